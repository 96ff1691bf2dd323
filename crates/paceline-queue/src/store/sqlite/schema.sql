-- Format version 1. Times are microseconds since the Unix epoch, and states are the numbers of `State`.

CREATE TABLE meta (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- Accepting a message only appends to this table. `seq` is the time of acceptance, made unique.
CREATE TABLE messages (
    seq INTEGER PRIMARY KEY,
    state INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    updated INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    lane INTEGER NOT NULL,
    ord INTEGER,             -- a fingerprint of the value of `ordered_by`
    who INTEGER NOT NULL,    -- 16 bits each of the account's and the sender's fingerprints, to filter within an index
    account TEXT NOT NULL,
    route TEXT NOT NULL,
    sender TEXT NOT NULL,
    external_id TEXT,
    routing BLOB NOT NULL,
    sealed BLOB,
    body BLOB NOT NULL
);
CREATE INDEX messages_by_state ON messages (state, seq, who) WHERE state > 0;

CREATE TABLE receipts (seq INTEGER PRIMARY KEY, provider_id TEXT, note TEXT, status INTEGER, reply BLOB);

-- Indexes in which neighbours in time lie far apart would cost a page for each message and commit. So messages are
-- filed in these two tables in bulk, shortly after they are accepted; `meta.filed` says how far that has come.
CREATE TABLE external_ids (fingerprint INTEGER, seq INTEGER, PRIMARY KEY (fingerprint, seq)) WITHOUT ROWID;

-- The messages that are waiting or sending. Of those with one lane and `ord`, exactly one is not `held`.
CREATE TABLE line (
    seq INTEGER PRIMARY KEY,
    lane INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    ord INTEGER,
    held INTEGER NOT NULL,
    not_before INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    who INTEGER NOT NULL
);
CREATE INDEX line_front ON line (lane, held, urgency, seq, not_before);
CREATE INDEX line_order ON line (lane, ord, seq) WHERE ord IS NOT NULL;
CREATE INDEX line_expiry ON line (expires);

-- With a `seq`, the key of a queued message. Otherwise that of a live request: in progress while `answer` is NULL,
-- and of unknown outcome if it is empty.
CREATE TABLE idempotency (key BLOB PRIMARY KEY, request BLOB NOT NULL, expires INTEGER NOT NULL, seq INTEGER, answer BLOB);
CREATE INDEX idempotency_expiry ON idempotency (expires);
CREATE INDEX idempotency_in_progress ON idempotency (expires) WHERE seq IS NULL AND answer IS NULL;

CREATE TABLE proven (account TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE throttles (quota INTEGER, key TEXT, until INTEGER NOT NULL, PRIMARY KEY (quota, key)) WITHOUT ROWID;

-- Webhooks that may be about a message that is still sending.
CREATE TABLE events (provider_id TEXT PRIMARY KEY, event TEXT NOT NULL) WITHOUT ROWID;
