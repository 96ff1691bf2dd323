-- Format version 3. Times are microseconds since the Unix epoch, and states are the numbers of `State`: 0 is waiting, 1
-- sending, 2 sent, 3 failed, 4 expired, 5 cancelled and 6 unknown. Text from users is stored as bytea, because the type
-- text cannot hold a NUL. Messages that are "in line" are the backlog: those in the states 0 and 1.

CREATE TABLE paceline.meta (
    version integer NOT NULL,
    secret_check bytea NOT NULL,
    fleet text NOT NULL,     -- the group of nodes that owns the queue; any of its nodes may deliver any message
    last_seq bigint NOT NULL DEFAULT 0
);

-- The settings that steer the whole queue: see `src/settings.rs`.
CREATE TABLE paceline.settings (name text PRIMARY KEY, value text NOT NULL);

CREATE TABLE paceline.counts (state smallint PRIMARY KEY, messages bigint NOT NULL DEFAULT 0);
INSERT INTO paceline.counts SELECT generate_series(0, 6);

-- A row for each process. Leases run by the database's clock.
CREATE TABLE paceline.nodes (
    id bigint PRIMARY KEY,
    is_alive boolean NOT NULL DEFAULT true,
    is_draining boolean NOT NULL DEFAULT true,
    expires timestamptz NOT NULL,
    reaps_from timestamptz NOT NULL DEFAULT '-infinity',
    -- The node's last round (a batch of jobs) and that round's result, which is returned again if the reply was lost.
    round bigint NOT NULL DEFAULT 0,
    result bigint[],
    holds text
);

CREATE TABLE paceline.accounts (
    account bytea PRIMARY KEY,
    in_line bigint NOT NULL,
    is_proven boolean NOT NULL,
    bytes_in_line bigint NOT NULL DEFAULT 0
);

-- The lanes that have a backlog. Only a lane's owner may begin to send the lane's messages.
CREATE TABLE paceline.lanes (
    id bigint PRIMARY KEY,
    owner bigint NOT NULL,
    in_line bigint NOT NULL,
    account bytea NOT NULL,
    route bytea NOT NULL,
    sender bytea NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX lanes_by_owner ON paceline.lanes (owner);

-- `seq` is the time of acceptance, made unique. Among the messages in the backlog with the same `ord`, exactly one is
-- not `held`.
CREATE TABLE paceline.messages (
    seq bigint PRIMARY KEY,
    lane bigint NOT NULL,
    updated bigint NOT NULL,
    expires bigint NOT NULL,
    not_before bigint NOT NULL DEFAULT 0,
    ord bigint,              -- a fingerprint of the lane and the value of `ordered_by`
    namesake bigint,         -- a fingerprint of `external_id`
    node bigint,             -- the last node to begin an attempt
    attempts integer NOT NULL DEFAULT 0,
    state smallint NOT NULL DEFAULT 0,
    urgency smallint NOT NULL,
    held boolean NOT NULL,
    account bytea NOT NULL,
    route bytea NOT NULL,
    sender bytea NOT NULL,
    external_id bytea,
    routing bytea NOT NULL,
    sealed bytea,
    body bytea NOT NULL,
    parked boolean NOT NULL DEFAULT false
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 100000);
CREATE INDEX messages_front ON paceline.messages (lane, urgency, seq, not_before)
    WHERE state = 0 AND NOT held AND NOT parked;
CREATE INDEX messages_parked ON paceline.messages (lane, urgency, seq) WHERE parked;
CREATE INDEX messages_in_order ON paceline.messages (ord, seq) WHERE state < 2 AND ord IS NOT NULL;
CREATE INDEX messages_expiry ON paceline.messages (expires) WHERE state = 0;
CREATE INDEX messages_by_state ON paceline.messages (state, seq);
CREATE INDEX messages_namesakes ON paceline.messages (namesake, seq) WHERE namesake IS NOT NULL;

CREATE TABLE paceline.receipts (seq bigint PRIMARY KEY, provider_id bytea, note bytea, status smallint, reply bytea);
-- The index holds digests, because an id may be too long for an index.
CREATE INDEX receipts_by_provider ON paceline.receipts (sha256(provider_id)) WHERE provider_id IS NOT NULL;

-- A row with a `seq` is the key of a queued message. Any other row is the key of a live request, which is in progress
-- on `node` while `answer` is NULL, and has an unknown outcome if `answer` is empty.
CREATE TABLE paceline.idempotency (
    key bytea PRIMARY KEY,
    request bytea NOT NULL,
    expires bigint NOT NULL,
    seq bigint,
    node bigint,
    token bigint,
    answer bytea
);
CREATE INDEX idempotency_expiry ON paceline.idempotency (expires);
CREATE INDEX idempotency_in_progress ON paceline.idempotency (node) WHERE seq IS NULL AND answer IS NULL;

CREATE TABLE paceline.throttles (quota bigint, key bytea, until bigint NOT NULL, PRIMARY KEY (quota, key));

-- Webhooks that may be about a message that is still sending.
CREATE TABLE paceline.events (provider_id bytea PRIMARY KEY, event bytea NOT NULL);

-- The provider's id for each sender's business, by a fingerprint of the account and the sender.
CREATE TABLE paceline.businesses (sender bigint PRIMARY KEY, business bytea NOT NULL, updated bigint NOT NULL);
CREATE INDEX businesses_by_time ON paceline.businesses (updated);

-- The arguments of `work`: a new message, the end of an attempt, and a pause. The structs in `rows.rs` have the same
-- fields.
CREATE TYPE paceline.arrival AS (
    lane bigint, ord bigint, namesake bigint, expires bigint, max_waiting bigint, urgency smallint,
    follows_another boolean, account bytea, route bytea, sender bytea, external_id bytea, routing bytea, sealed bytea,
    body bytea, key bytea, request bytea, key_expires bigint, max_waiting_bytes bigint
);
CREATE TYPE paceline.ending AS (
    seq bigint, state smallint, not_before bigint, provider_id bytea, note bytea, status smallint, reply bytea
);
CREATE TYPE paceline.throttle AS (quota bigint, key bytea, until bigint);
