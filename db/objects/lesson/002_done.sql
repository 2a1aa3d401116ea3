CREATE TABLE done (visitor TEXT PRIMARY KEY);  -- '' stands for everyone

INSERT INTO done SELECT '' FROM lesson WHERE done;
ALTER TABLE lesson DROP COLUMN done;

UPDATE lesson SET following = 'done' WHERE following = 'intro';  -- the last lesson leads to the end of the course
