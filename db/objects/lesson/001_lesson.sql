CREATE TABLE lesson (
    id INTEGER PRIMARY KEY CHECK (id = 1),  -- a lesson has a database to itself, so one row is enough
    title TEXT NOT NULL,
    body TEXT NOT NULL,
    following TEXT NOT NULL,
    done INTEGER NOT NULL
);
