-- Format version 3. Times are microseconds since the Unix epoch, and states are the numbers of `State`.

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- The settings that steer the whole queue: see `src/settings.rs`.
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- `seq` is the time of acceptance, made unique. A message that is sending keeps the state 0 here, and has a row in
-- `sending`.
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    state INTEGER NOT NULL,
    attempts INTEGER NOT NULL,  -- the attempts that have ended
    updated INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    ord INTEGER NOT NULL,       -- a fingerprint of the value of `ordered_by`, or 0
    who INTEGER NOT NULL,       -- 16 bits each of the account's and the sender's fingerprints, to filter within an index
    account TEXT NOT NULL,
    route TEXT NOT NULL,
    sender TEXT NOT NULL,
    external_id TEXT,
    routing BLOB NOT NULL,
    sealed BLOB,
    body BLOB NOT NULL
);
CREATE INDEX messages_by_state ON messages (state, seq, who);
-- The index includes each message's size, so that recovery can add up the backlog's bytes without reading the messages.
CREATE INDEX messages_expiry ON messages (expires, lane, length(routing) + length(sealed) + length(body)) WHERE state = 0;

-- The messages that are sending. They have a table of their own, because marking each in `messages` would rewrite a
-- page.
CREATE TABLE sending (seq INTEGER PRIMARY KEY, began INTEGER NOT NULL);

CREATE TABLE receipts (seq INTEGER PRIMARY KEY, provider_id TEXT, note TEXT, status INTEGER, reply BLOB);

-- Writes to `line` and `aliases` are deferred: see `index_flush.rs`. Both tables are complete for every `messages.seq`
-- and `endings.at` up to `meta.filed`.

-- The lane index: the messages that are waiting or sending. Among the messages with the same lane and the same `ord`
-- other than 0, exactly one is not `held`.
CREATE TABLE line (
    lane INTEGER,
    ord INTEGER,
    seq INTEGER,
    held INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    not_before INTEGER NOT NULL,
    parked INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (lane, ord, seq)
) WITHOUT ROWID;
CREATE INDEX line_front ON line (lane, held, parked, urgency, seq, not_before);

-- Fingerprints of `external_id` and `provider_id`.
CREATE TABLE aliases (fingerprint INTEGER, seq INTEGER, PRIMARY KEY (fingerprint, seq)) WITHOUT ROWID;

-- The redo log of the messages that have finished since `meta.filed`. `at` is from the same sequence as `messages.seq`.
CREATE TABLE endings (at INTEGER PRIMARY KEY, lane INTEGER NOT NULL, ord INTEGER NOT NULL, seq INTEGER NOT NULL);

-- A row with a `seq` is the key of a queued message. Any other row is the key of a live request, which is in progress
-- while `answer` is NULL, and has an unknown outcome if `answer` is empty.
CREATE TABLE idempotency (key BLOB PRIMARY KEY, request BLOB NOT NULL, expires INTEGER NOT NULL, seq INTEGER, answer BLOB);
CREATE INDEX idempotency_expiry ON idempotency (expires);
CREATE INDEX idempotency_in_progress ON idempotency (expires) WHERE seq IS NULL AND answer IS NULL;

-- The accounts that have had a message accepted, and no message answered with 401 since.
CREATE TABLE proven (account TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE throttles (quota INTEGER, key TEXT, until INTEGER NOT NULL, PRIMARY KEY (quota, key)) WITHOUT ROWID;

-- Webhooks that may be about a message that is still sending.
CREATE TABLE events (provider_id TEXT PRIMARY KEY, event TEXT NOT NULL) WITHOUT ROWID;

-- The provider's id for each sender's business, by a fingerprint of the account and the sender.
CREATE TABLE businesses (sender INTEGER PRIMARY KEY, business TEXT NOT NULL, updated INTEGER NOT NULL);
CREATE INDEX businesses_by_time ON businesses (updated);
