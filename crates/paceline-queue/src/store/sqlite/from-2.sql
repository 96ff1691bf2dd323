-- From format version 2 to 3, which `schema.sql` describes.

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO settings SELECT name, value FROM meta WHERE name = 'paused';
DELETE FROM meta WHERE name = 'paused';
INSERT INTO settings SELECT 'unscoped_keys_until', expires FROM idempotency ORDER BY expires DESC LIMIT 1;

DROP INDEX messages_expiry;
CREATE INDEX messages_expiry ON messages (expires, lane, length(routing) + length(sealed) + length(body)) WHERE state = 0;

DROP INDEX line_front;
ALTER TABLE line ADD COLUMN parked INTEGER NOT NULL DEFAULT 0;
CREATE INDEX line_front ON line (lane, held, parked, urgency, seq, not_before);

CREATE TABLE businesses (sender INTEGER PRIMARY KEY, business TEXT NOT NULL, updated INTEGER NOT NULL);
CREATE INDEX businesses_by_time ON businesses (updated);
