-- From format version 1 to 2.

DROP INDEX messages_by_state;
CREATE TABLE sending (seq INTEGER PRIMARY KEY, began INTEGER NOT NULL);
INSERT INTO sending SELECT seq, updated FROM messages WHERE state = 1;
UPDATE messages SET state = 0, attempts = attempts - 1 WHERE seq IN (SELECT seq FROM sending);
UPDATE messages SET ord = 0 WHERE ord IS NULL;
CREATE INDEX messages_by_state ON messages (state, seq, who);
CREATE INDEX messages_expiry ON messages (expires) WHERE state = 0;

ALTER TABLE line RENAME TO old_line;
CREATE TABLE line (
    lane INTEGER, ord INTEGER, seq INTEGER, held INTEGER NOT NULL, urgency INTEGER NOT NULL, not_before INTEGER NOT NULL,
    PRIMARY KEY (lane, ord, seq)
) WITHOUT ROWID;
INSERT INTO line SELECT lane, coalesce(ord, 0), seq, held, urgency, not_before FROM old_line ORDER BY 1, 2, 3;
DROP TABLE old_line;
CREATE INDEX line_front ON line (lane, held, urgency, seq, not_before);

-- These rows of `endings` make recovery add the providers' ids to `aliases`, as it would after a crash.
ALTER TABLE external_ids RENAME TO aliases;
CREATE TABLE endings (at INTEGER PRIMARY KEY, lane INTEGER NOT NULL, ord INTEGER NOT NULL, seq INTEGER NOT NULL);
INSERT INTO endings
SELECT coalesce((SELECT value FROM meta WHERE name = 'filed'), 0) + row_number() OVER (ORDER BY seq), lane, ord, seq
FROM receipts JOIN messages USING (seq) WHERE provider_id IS NOT NULL;
