CREATE TABLE entries (line TEXT);
