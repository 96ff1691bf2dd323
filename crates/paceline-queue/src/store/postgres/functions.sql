-- Every change of state is one call of one of these functions, and the calls are serialised by one advisory lock. The
-- lock is never held while the database waits for a client, so a frozen node blocks no other node.
--
-- The parameter `me` is the calling node's id, and `now` is that node's time. `tables.sql` lists the states' numbers.
--
-- Where a row is wanted by its `seq`, its state is compared as `state + 0`: with stale statistics, the planner might
-- otherwise read all of an index on the state.

-- Functions hold no data, so each migration replaces them all.
DO $$
DECLARE
    earlier regprocedure;
BEGIN
    FOR earlier IN SELECT oid FROM pg_proc WHERE pronamespace = 'paceline'::regnamespace LOOP
        EXECUTE format('DROP FUNCTION %s', earlier);
    END LOOP;
END $$;

-- What a message counts for against its account's bound in bytes.
CREATE FUNCTION paceline.size(routing bytea, sealed bytea, body bytea) RETURNS bigint LANGUAGE sql IMMUTABLE
AS 'SELECT length(routing)::bigint + length(sealed) + length(body)';

-- Takes the lock that all changes share, until the end of the transaction.
CREATE FUNCTION paceline.take_turn() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_xact_lock(1885430629, 1)';

-- Notifies each owner of its lanes that have new work, with the urgency. The lanes go in groups of 300, because a
-- notification holds at most 8,000 bytes.
CREATE FUNCTION paceline.tell(owners bigint[], ids bigint[], urgencies smallint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('paceline_' || owner, string_agg(concat(id, ' ', urgency), ','))
    FROM unnest(owners, ids, urgencies) WITH ORDINALITY AS news(owner, id, urgency) WHERE owner IS NOT NULL
    GROUP BY owner, ordinality / 300;
END $$;

-- Looks up the lanes' owners, and notifies them.
CREATE FUNCTION paceline.announce(ids bigint[], urgencies smallint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM paceline.tell(
        ARRAY(SELECT (SELECT owner FROM paceline.lanes WHERE id = asked) FROM unnest(ids) AS asked), ids, urgencies
    );
END $$;

-- Releases the first message in the backlog for each of these ordering keys.
CREATE FUNCTION paceline.release(ords bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    lanes bigint[];
    urgencies smallint[];
BEGIN
    WITH released AS (
        UPDATE paceline.messages SET held = false
        WHERE seq = ANY (ARRAY(
            SELECT (SELECT seq FROM paceline.messages WHERE ord = freed AND state < 2 ORDER BY ord, seq LIMIT 1)
            FROM unnest(ords) AS freed
        ))
        RETURNING lane, urgency
    )
    SELECT array_agg(lane), array_agg(urgency) INTO lanes, urgencies FROM released;
    IF lanes IS NOT NULL THEN
        PERFORM paceline.announce(lanes, urgencies);
    END IF;
END $$;

-- Applies priority inheritance. An urgent message cannot overtake the earlier messages with its ordering key, so those
-- messages take on its urgency.
CREATE FUNCTION paceline.hurry(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    urgent record;
BEGIN
    FOR urgent IN
        SELECT seq, ord, urgency FROM paceline.messages AS own
        WHERE seq = ANY (seqs) AND urgency < (
            SELECT urgency FROM paceline.messages WHERE ord = own.ord AND state < 2 AND seq < own.seq
            ORDER BY ord DESC, seq DESC LIMIT 1
        )
    LOOP
        UPDATE paceline.messages SET urgency = urgent.urgency
        WHERE ord = urgent.ord AND state < 2 AND seq + 0 < urgent.seq AND urgency > urgent.urgency;
    END LOOP;
END $$;

-- Changes the states of messages, and keeps the counts, the lanes and the order in step. Every transition goes through
-- this function. The caller has made sure that each transition is allowed.
CREATE FUNCTION paceline.move(me bigint, now bigint, seqs bigint[], states smallint[], waits bigint[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed bigint[];
    emptied bigint[];
    lanes bigint[];
    urgencies smallint[];
BEGIN
    WITH moves AS MATERIALIZED (
        SELECT asked.seq, target, wait, source, bytes
        FROM unnest(seqs, states, waits) AS asked(seq, target, wait), LATERAL (
            SELECT state AS source, paceline.size(routing, sealed, body) AS bytes
            FROM paceline.messages WHERE seq = asked.seq OFFSET 0
        ) AS before
    ), moved AS (
        UPDATE paceline.messages AS own SET
            state = target,
            updated = now,
            not_before = coalesce(wait, 0),
            parked = false,
            attempts = attempts + (target = 1)::integer,
            node = CASE WHEN target = 1 THEN me ELSE node END,
            sealed = CASE WHEN target NOT IN (2, 5) THEN sealed END
        FROM moves WHERE own.seq = moves.seq
        RETURNING source, target, lane, ord, held, urgency, account, route, sender, bytes,
            (target < 2)::integer - (source < 2)::integer AS joined
    ), counted AS (
        UPDATE paceline.counts SET messages = messages + change
        FROM (
            SELECT state, sum(change) AS change
            FROM moved, LATERAL (VALUES (source, -1), (target, 1)) AS each(state, change) GROUP BY state
        ) AS changes
        WHERE counts.state = changes.state
    ), by_account AS (
        UPDATE paceline.accounts SET in_line = in_line + change, bytes_in_line = bytes_in_line + bytes
        FROM (
            SELECT account, sum(joined) AS change, sum(joined * bytes) AS bytes FROM moved WHERE joined <> 0 GROUP BY account
        ) AS changes
        WHERE accounts.account = changes.account
    ), by_lane AS (
        INSERT INTO paceline.lanes
        SELECT lane, me, sum(joined), account, route, sender FROM moved WHERE joined <> 0
        GROUP BY lane, account, route, sender
        ON CONFLICT (id) DO UPDATE SET in_line = paceline.lanes.in_line + excluded.in_line
        RETURNING id, in_line
    )
    SELECT
        array_agg(ord) FILTER (WHERE joined < 0 AND NOT held AND ord IS NOT NULL),
        array_agg(lane) FILTER (WHERE target = 0),
        array_agg(urgency) FILTER (WHERE target = 0),
        (SELECT array_agg(id) FROM by_lane WHERE in_line = 0)
    INTO freed, lanes, urgencies, emptied FROM moved;

    IF emptied IS NOT NULL THEN
        DELETE FROM paceline.lanes WHERE id = ANY (emptied);
    END IF;
    IF freed IS NOT NULL THEN
        PERFORM paceline.release(freed);
    END IF;
    IF lanes IS NOT NULL THEN
        PERFORM paceline.announce(lanes, urgencies);
    END IF;
END $$;

-- Moves all of these messages to the same state.
CREATE FUNCTION paceline.move_all(me bigint, now bigint, seqs bigint[], state integer) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(seqs) > 0 THEN
        PERFORM paceline.move(me, now, seqs, array_fill(state::smallint, ARRAY[cardinality(seqs)]));
    END IF;
END $$;

-- Stores receipts, and replaces any earlier receipts of the same messages.
CREATE FUNCTION paceline.keep(receipts paceline.ending[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO paceline.receipts SELECT seq, provider_id, note, status, reply FROM unnest(receipts)
    ON CONFLICT (seq) DO UPDATE SET
        provider_id = excluded.provider_id, note = excluded.note, status = excluded.status, reply = excluded.reply;
END $$;

-- Builds a receipt that has a note and no reply.
CREATE FUNCTION paceline.noted(seq bigint, provider_id bytea, note bytea) RETURNS paceline.ending LANGUAGE sql
AS 'SELECT seq, NULL::smallint, NULL::bigint, provider_id, note, NULL::smallint, NULL::bytea';

-- Decides which new messages to store. No two of the messages may have the same idempotency key. Each result is:
-- - `base` plus the message's position, if the message is to be stored under that number;
-- - the negated number of the earlier message, if the request is a repeat;
-- - 0, if the account is full;
-- - -1, if the key came before with another request.
CREATE FUNCTION paceline.admit(base bigint, arrivals paceline.arrival[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    results bigint[];
    tight record;
    arrival record;
BEGIN
    SELECT
        array_agg(CASE WHEN key IS NULL THEN base + ordinality ELSE coalesce((
            SELECT CASE WHEN request = own.request AND seq IS NOT NULL THEN -seq ELSE -1 END
            FROM paceline.idempotency WHERE key = own.key
        ), base + ordinality) END)
    INTO results FROM unnest(arrivals) WITH ORDINALITY AS own;

    -- Messages are checked one by one only for an account that the whole batch would overfill.
    FOR tight IN
        SELECT account, coalesce(in_line, 0) AS messages, coalesce(bytes_in_line, 0) AS bytes
        FROM (
            SELECT account, min(max_waiting) - count(*) AS spare_messages,
                min(max_waiting_bytes) - sum(paceline.size(routing, sealed, body)) AS spare_bytes
            FROM unnest(arrivals) GROUP BY account
        ) AS asked LEFT JOIN paceline.accounts USING (account)
        WHERE coalesce(in_line, 0) > spare_messages OR coalesce(bytes_in_line, 0) > spare_bytes
    LOOP
        FOR arrival IN
            SELECT ordinality AS place, max_waiting, max_waiting_bytes, paceline.size(routing, sealed, body) AS bytes
            FROM unnest(arrivals) WITH ORDINALITY WHERE account = tight.account AND results[ordinality] = base + ordinality
        LOOP
            IF tight.messages >= arrival.max_waiting OR tight.bytes + arrival.bytes > arrival.max_waiting_bytes THEN
                results[arrival.place] := 0;
            ELSE
                tight.messages := tight.messages + 1;
                tight.bytes := tight.bytes + arrival.bytes;
            END IF;
        END LOOP;
    END LOOP;
    RETURN results;
END $$;

-- Stores the new messages that `admit` allows, and returns the results of `admit`.
CREATE FUNCTION paceline.accept(me bigint, now bigint, arrivals paceline.arrival[]) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    base bigint;
    results bigint[];
    followers bigint[];
    owners bigint[];
    lanes bigint[];
    urgency_of_all smallint;
BEGIN
    UPDATE paceline.meta SET last_seq = greatest(last_seq, now - 1) + cardinality(arrivals)
    RETURNING last_seq - cardinality(arrivals) INTO base;
    results := paceline.admit(base, arrivals);

    WITH inserted AS (
        INSERT INTO paceline.messages (
            seq, lane, updated, expires, ord, namesake, urgency, held, account, route, sender, external_id, routing,
            sealed, body
        )
        SELECT base + ordinality, lane, now, expires, ord, namesake, urgency,
            ord IS NOT NULL AND (
                (SELECT seq FROM paceline.messages WHERE ord = new.ord AND state < 2 ORDER BY ord DESC, seq DESC LIMIT 1) IS NOT NULL
                OR follows_another AND EXISTS (
                    SELECT FROM unnest(arrivals) WITH ORDINALITY AS other
                    WHERE ord = new.ord AND ordinality < new.ordinality AND results[ordinality] = base + ordinality OFFSET 0
                )
            ),
            account, route, sender, external_id, routing, sealed, body
        FROM unnest(arrivals) WITH ORDINALITY AS new WHERE results[ordinality] = base + ordinality
        RETURNING seq, held, lane, urgency, account, route, sender, paceline.size(routing, sealed, body) AS bytes
    ), by_lane AS (
        SELECT lane, count(*) AS added, sum(bytes) AS bytes, account, route, sender
        FROM inserted GROUP BY lane, account, route, sender
    ), laned AS (
        INSERT INTO paceline.lanes SELECT lane, me, added, account, route, sender FROM by_lane
        ON CONFLICT (id) DO UPDATE SET in_line = paceline.lanes.in_line + excluded.in_line
        RETURNING id, owner
    ), by_account AS (
        INSERT INTO paceline.accounts SELECT account, sum(added), true, sum(bytes) FROM by_lane GROUP BY account
        ON CONFLICT (account) DO UPDATE SET
            in_line = accounts.in_line + excluded.in_line, bytes_in_line = accounts.bytes_in_line + excluded.bytes_in_line,
            is_proven = accounts.is_proven OR accounts.in_line = 0
    ), counted AS (
        UPDATE paceline.counts SET messages = messages + (SELECT count(*) FROM inserted) WHERE state = 0
    )
    SELECT * INTO owners, lanes, urgency_of_all, followers
    FROM (SELECT array_agg(owner) AS owners, array_agg(id) AS ids FROM laned) AS news,
        (SELECT min(urgency), array_agg(seq) FILTER (WHERE held) FROM inserted) AS stored;

    INSERT INTO paceline.idempotency
    SELECT key, request, key_expires, base + ordinality FROM unnest(arrivals) WITH ORDINALITY
    WHERE key IS NOT NULL AND results[ordinality] = base + ordinality ON CONFLICT DO NOTHING;
    IF lanes IS NOT NULL THEN
        -- Every lane gets the batch's highest urgency. Too high an urgency only makes a lane read its front again.
        PERFORM paceline.tell(owners, lanes, array_fill(urgency_of_all, ARRAY[cardinality(lanes)]));
    END IF;
    IF followers IS NOT NULL THEN
        PERFORM paceline.hurry(followers);
    END IF;
    RETURN results;
END $$;

-- Moves messages to `sending`, and returns their numbers. This is the fence: a node begins only the messages of lanes
-- that it owns, and begins none in a database that has been restored. The function is not named `begin`, because psql
-- cannot restore a dump that has a function of that name.
CREATE FUNCTION paceline.begin_attempts(me bigint, now bigint, seqs bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    begun bigint[];
    expired bigint[];
BEGIN
    IF EXISTS (SELECT FROM paceline.settings WHERE name = 'restored') THEN
        RETURN NULL;
    END IF;
    SELECT array_agg(seq) FILTER (WHERE expires > now), array_agg(seq) FILTER (WHERE expires <= now) INTO begun, expired
    FROM paceline.messages
    WHERE seq = ANY (seqs) AND state + 0 = 0 AND NOT held AND me = (SELECT owner FROM paceline.lanes WHERE id = lane);
    PERFORM paceline.move_all(me, now, begun, 1), paceline.move_all(me, now, expired, 4);
    RETURN begun;
END $$;

-- Ends attempts. A node that was taken for dead may still report that its message was sent or has failed, but may not
-- put the message back to waiting.
CREATE FUNCTION paceline.settle(me bigint, now bigint, endings paceline.ending[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE paceline.accounts SET is_proven = false WHERE account = ANY (ARRAY(
        SELECT (SELECT account FROM paceline.messages WHERE seq = own.seq) FROM unnest(endings) AS own WHERE status = 401
    ));
    endings := ARRAY(
        SELECT own FROM unnest(endings) AS own
        WHERE (
            SELECT node = me AND (state = 1 OR state = 6 AND own.state IN (2, 3)) FROM paceline.messages WHERE seq = own.seq
        )
    );
    PERFORM paceline.move(me, now, array_agg(seq), array_agg(state), array_agg(not_before)) FROM unnest(endings);
    PERFORM paceline.keep(endings);
END $$;

-- Fails over from the nodes whose lease has run out: their attempts and live requests become unknown. Then shares the
-- lanes of dead and retiring nodes among the nodes that still drain.
CREATE FUNCTION paceline.reap(me bigint, now bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    dead bigint[];
    heirs bigint[];
    lost bigint[];
    lanes bigint[];
BEGIN
    WITH reaped AS (
        UPDATE paceline.nodes SET is_alive = false, holds = NULL
        WHERE is_alive AND expires < clock_timestamp() AND id <> me RETURNING id
    )
    SELECT array_agg(id) INTO dead FROM reaped;
    IF dead IS NOT NULL THEN
        lost := ARRAY(SELECT seq FROM paceline.messages WHERE state = 1 AND node = ANY (dead));
        PERFORM paceline.move_all(me, now, lost, 6);
        PERFORM paceline.keep(ARRAY(
            SELECT paceline.noted(seq, NULL, 'its node stopped while it was being sent') FROM unnest(lost) AS seq
        ));
        UPDATE paceline.idempotency SET answer = '' WHERE node = ANY (dead) AND seq IS NULL AND answer IS NULL;
    END IF;

    heirs := ARRAY(SELECT id FROM paceline.nodes WHERE is_alive AND is_draining);
    IF cardinality(heirs) > 0 THEN
        WITH dealt AS (
            UPDATE paceline.lanes SET owner = heirs[1 + abs(id % cardinality(heirs))]
            WHERE owner = ANY (ARRAY(SELECT id FROM paceline.nodes WHERE id <> ALL (heirs))) RETURNING id
        )
        SELECT array_agg(id) INTO lanes FROM dealt;
        PERFORM paceline.announce(lanes, array_fill(0::smallint, ARRAY[coalesce(cardinality(lanes), 0)]));
        DELETE FROM paceline.nodes WHERE NOT is_alive AND expires < clock_timestamp() - interval '7 days';
    END IF;
END $$;

-- Pauses the queue if the database lacks a round that a node knows to have been committed. The caller must allow for
-- `reap`, which deletes a node's row after seven days.
CREATE FUNCTION paceline.check_watermark(node bigint, known_round bigint, reason text) RETURNS void LANGUAGE sql AS $$
    INSERT INTO paceline.settings SELECT 'restored', reason
    WHERE NOT EXISTS (SELECT FROM paceline.nodes WHERE id = node AND round >= known_round) ON CONFLICT DO NOTHING
$$;

-- Runs one round, which is a node's batch of jobs, and renews the node's lease. Returns the results of `accept`
-- followed by those of `begin_attempts`. A round that is sent again changes nothing, and returns its first result.
CREATE FUNCTION paceline.work(
    me bigint, this_round bigint, lease_seconds float8, now bigint, arrivals paceline.arrival[], beginnings bigint[],
    endings paceline.ending[], throttles paceline.throttle[]
) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    lease constant interval := make_interval(secs => lease_seconds);
    node paceline.nodes;
    results bigint[] := '{}';
    reaps boolean;
BEGIN
    PERFORM paceline.take_turn();
    SELECT * INTO node FROM paceline.nodes WHERE id = me;
    IF NOT FOUND THEN
        INSERT INTO paceline.nodes (id, expires) VALUES (me, clock_timestamp() + lease) RETURNING * INTO node;
    ELSIF node.round >= this_round THEN
        RETURN node.result;
    ELSIF node.expires < clock_timestamp() + lease / 2 THEN
        -- This node has been cut off. If the database was the cause, the other nodes need a moment to come back too, so
        -- this node waits before it reaps any of them.
        node.reaps_from := clock_timestamp() + lease / 2;
    END IF;

    IF cardinality(endings) > 0 THEN
        PERFORM paceline.settle(me, now, endings);
    END IF;
    IF cardinality(throttles) > 0 THEN
        INSERT INTO paceline.throttles AS own SELECT quota, key, max(until) FROM unnest(throttles) GROUP BY quota, key
        ON CONFLICT (quota, key) DO UPDATE SET until = greatest(own.until, excluded.until);
    END IF;
    IF cardinality(arrivals) > 0 THEN
        results := paceline.accept(me, now, arrivals);
    END IF;
    IF cardinality(beginnings) > 0 THEN
        results := results || paceline.begin_attempts(me, now, beginnings);
    END IF;

    reaps := node.reaps_from < clock_timestamp();
    UPDATE paceline.nodes SET
        is_alive = true, expires = clock_timestamp() + lease, round = this_round, result = results,
        reaps_from = CASE WHEN reaps THEN clock_timestamp() + interval '0.5 s' ELSE node.reaps_from END
    WHERE id = me;
    IF reaps THEN
        PERFORM paceline.reap(me, now);
    END IF;
    RETURN results;
END $$;

CREATE FUNCTION paceline.defer(wanted bigint, until bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    deferred record;
BEGIN
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET not_before = until, parked = false WHERE seq = wanted AND state + 0 = 0
    RETURNING lane, urgency INTO deferred;
    PERFORM paceline.announce(ARRAY[deferred.lane], ARRAY[deferred.urgency]);
END $$;

CREATE FUNCTION paceline.shorten_waits(ids bigint[], until bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- The messages are found before the lock is taken, because the search reads each lane's whole index.
    deferred constant bigint[] := ARRAY(
        SELECT seq FROM unnest(ids) AS id, LATERAL (
            SELECT seq FROM paceline.messages WHERE lane = id AND state = 0 AND NOT held AND NOT parked AND not_before > until
            ORDER BY lane, urgency, seq
        ) AS later
    );
BEGIN
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET not_before = until WHERE seq = ANY (deferred) AND not_before + 0 > until;
    PERFORM paceline.announce(ids, array_fill(0::smallint, ARRAY[cardinality(ids)]));
END $$;

CREATE FUNCTION paceline.park(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET parked = true WHERE seq = ANY (seqs) AND state + 0 = 0;
END $$;

-- Unparks one batch of a lane's messages. Returns whether more may be parked.
CREATE FUNCTION paceline.unpark(id bigint, batch integer) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[];
BEGIN
    -- Each lane calls this when it starts, and few lanes have parked messages, so only those lanes take the lock.
    seqs := ARRAY(SELECT seq FROM paceline.messages WHERE lane = id AND parked ORDER BY lane, urgency, seq LIMIT batch);
    IF cardinality(seqs) = 0 THEN
        RETURN false;
    END IF;
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET parked = false WHERE seq = ANY (seqs);
    RETURN cardinality(seqs) = batch;
END $$;

-- Moves a message to the state `targets[state + 1]`, unless that element is NULL. Returns the previous state.
CREATE FUNCTION paceline.change(
    me bigint, now bigint, wanted bigint, targets smallint[], new_expiry bigint, provider_id bytea, note bytea
) RETURNS smallint LANGUAGE plpgsql AS $$
DECLARE
    own paceline.messages;
    free record;
BEGIN
    PERFORM paceline.take_turn();
    SELECT * INTO own FROM paceline.messages WHERE seq = wanted;
    IF targets[own.state + 1] IS NULL THEN
        RETURN own.state;
    END IF;
    IF targets[own.state + 1] = 0 THEN
        -- A retried message goes before the later messages with its `ord`, unless one of those is already sending.
        SELECT seq, state = 0 AND seq > wanted AS yields INTO free FROM paceline.messages
        WHERE ord = own.ord AND state < 2 AND NOT held ORDER BY ord, seq LIMIT 1;
        UPDATE paceline.messages SET held = true WHERE seq = free.seq AND free.yields;
        UPDATE paceline.messages SET expires = new_expiry, held = coalesce(NOT free.yields, false) WHERE seq = wanted;
    END IF;
    PERFORM paceline.move_all(me, now, ARRAY[wanted], targets[own.state + 1]);
    IF note IS NOT NULL THEN
        INSERT INTO paceline.receipts (seq, provider_id, note) VALUES (wanted, provider_id, note)
        ON CONFLICT (seq) DO UPDATE SET provider_id = excluded.provider_id, note = excluded.note;
    END IF;
    RETURN own.state;
END $$;

-- Gives a message another account and other headers. Returns false if the message is sending, or is held and would
-- change its account. Returns NULL if the message no longer has `old_sealed`.
CREATE FUNCTION paceline.rekey(
    me bigint, now bigint, wanted bigint, old_sealed bytea, new_sealed bytea, new_account bytea, new_lane bigint, new_ord bigint
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own record;
BEGIN
    PERFORM paceline.take_turn();
    SELECT state, held, account, expires INTO own FROM paceline.messages WHERE seq = wanted AND sealed = old_sealed;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF own.state = 1 OR own.state = 0 AND own.held AND own.account <> new_account THEN
        RETURN false;
    END IF;
    INSERT INTO paceline.accounts VALUES (new_account, 0, false) ON CONFLICT DO NOTHING;
    -- The message leaves its old lane by expiring, and joins its new lane as a retried message would.
    IF own.state = 0 THEN
        PERFORM paceline.move_all(me, now, ARRAY[wanted], 4);
    END IF;
    UPDATE paceline.messages SET sealed = new_sealed, account = new_account, lane = new_lane, ord = new_ord WHERE seq = wanted;
    IF own.state = 0 THEN
        PERFORM paceline.change(me, now, wanted, array_fill(0::smallint, ARRAY[7]), own.expires, NULL, NULL);
    END IF;
    RETURN true;
END $$;

-- Applies a webhook: settles the message `proved` as sent, unless some message already has the provider's id `theirs`.
-- Returns false if the candidates `seqs` are no longer in the `states` in which the caller saw them.
CREATE FUNCTION paceline.witness(
    me bigint, now bigint, proved bigint, theirs bytea, seqs bigint[], states smallint[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM paceline.take_turn();
    IF EXISTS (SELECT FROM paceline.receipts WHERE provider_id IS NOT NULL AND sha256(provider_id) = sha256(theirs)) THEN
        RETURN true;
    END IF;
    IF EXISTS (
        SELECT FROM unnest(seqs, states) AS seen(seq, state)
        WHERE state IS DISTINCT FROM (SELECT state FROM paceline.messages WHERE seq = seen.seq)
    ) THEN
        RETURN false;
    END IF;
    PERFORM paceline.move_all(me, now, ARRAY[proved], 2);
    PERFORM paceline.keep(ARRAY[paceline.noted(proved, theirs, 'settled by a webhook')]);
    RETURN true;
END $$;

-- Expires and deletes up to about `batch` rows of each kind that is due. Returns whether more may be due.
CREATE FUNCTION paceline.tidy(me bigint, now bigint, cutoff bigint, batch integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    due bigint[];
    most integer;
    deleted integer;
BEGIN
    PERFORM paceline.take_turn();
    due := ARRAY(SELECT seq FROM paceline.messages WHERE state = 0 AND expires <= now ORDER BY expires LIMIT batch);
    PERFORM paceline.move_all(me, now, due, 4);
    most := cardinality(due);
    FOR finished IN 2..5 LOOP
        -- Only the oldest messages are examined, so messages that finished late may delay the deletion of newer ones.
        due := ARRAY(
            SELECT seq FROM (
                SELECT seq, updated FROM paceline.messages WHERE (state, seq) >= (finished::smallint, 0) AND (state, seq) <= (finished::smallint, cutoff)
                ORDER BY state, seq LIMIT 2 * batch
            ) AS oldest WHERE updated <= cutoff
        );
        CONTINUE WHEN cardinality(due) = 0;
        DELETE FROM paceline.messages WHERE seq = ANY (due);
        DELETE FROM paceline.receipts WHERE seq = ANY (due);
        UPDATE paceline.counts SET messages = messages - cardinality(due) WHERE state = finished;
        most := greatest(most, cardinality(due));
    END LOOP;
    DELETE FROM paceline.throttles WHERE until <= now;
    DELETE FROM paceline.idempotency
    WHERE key = ANY (ARRAY(SELECT key FROM paceline.idempotency WHERE expires <= now ORDER BY expires LIMIT batch));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN greatest(most, deleted) >= batch;
END $$;
