-- A comment, and a string that holds one: both bear on the stored fingerprint.
ALTER TABLE legs ADD COLUMN note TEXT DEFAULT '-- none;';
