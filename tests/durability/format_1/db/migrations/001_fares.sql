CREATE TABLE fares (ride TEXT, cents INTEGER);
