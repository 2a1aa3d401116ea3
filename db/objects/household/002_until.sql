ALTER TABLE events ADD COLUMN until TEXT NOT NULL DEFAULT '24:00';  -- when it is over, on that day

UPDATE events SET until = time WHERE time != '';
