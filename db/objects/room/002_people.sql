ALTER TABLE posts ADD COLUMN person TEXT;  -- the writer's id. NULL for the bot, and for posts from before there were ids
