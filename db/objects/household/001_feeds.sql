CREATE TABLE feeds (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- never used again, since a fetch may outlast its feed
    name TEXT NOT NULL,
    url TEXT,  -- NULL for the sample
    fetched_at REAL,
    error TEXT
);

CREATE TABLE events (
    feed INTEGER NOT NULL REFERENCES feeds ON DELETE CASCADE,
    day TEXT NOT NULL,
    time TEXT NOT NULL,
    title TEXT NOT NULL
);
