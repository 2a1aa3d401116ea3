CREATE TABLE posts (
    id TEXT PRIMARY KEY,  -- chosen by the browser, so that a post which is sent twice is stored once
    who TEXT NOT NULL,
    text TEXT NOT NULL
);
