-- From format version 2 to 3, which `tables.sql` describes.

CREATE TABLE paceline.settings (name text PRIMARY KEY, value text NOT NULL);
INSERT INTO paceline.settings SELECT 'paused', paused FROM paceline.meta;
INSERT INTO paceline.settings SELECT 'unscoped_keys_until', expires FROM paceline.idempotency ORDER BY expires DESC LIMIT 1;
ALTER TABLE paceline.meta DROP COLUMN paused;

ALTER TABLE paceline.accounts ADD COLUMN bytes_in_line bigint NOT NULL DEFAULT 0;
UPDATE paceline.accounts SET bytes_in_line = bytes
FROM (
    SELECT account, sum(length(routing) + length(sealed) + length(body)) AS bytes
    FROM paceline.messages WHERE state < 2 GROUP BY account
) AS totals
WHERE accounts.account = totals.account;

ALTER TABLE paceline.messages ADD COLUMN parked boolean NOT NULL DEFAULT false;
DROP INDEX paceline.messages_front;
CREATE INDEX messages_front ON paceline.messages (lane, urgency, seq, not_before)
    WHERE state = 0 AND NOT held AND NOT parked;
CREATE INDEX messages_parked ON paceline.messages (lane, urgency, seq) WHERE parked;

CREATE TABLE paceline.businesses (sender bigint PRIMARY KEY, business bytea NOT NULL, updated bigint NOT NULL);
CREATE INDEX businesses_by_time ON paceline.businesses (updated);

ALTER TYPE paceline.arrival ADD ATTRIBUTE max_waiting_bytes bigint;
