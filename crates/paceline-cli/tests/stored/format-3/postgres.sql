--
-- PostgreSQL database dump
--


-- Dumped from database version 15.18 (Debian 15.18-0+deb12u1)
-- Dumped by pg_dump version 15.18 (Debian 15.18-0+deb12u1)

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: paceline; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA paceline;


--
-- Name: arrival; Type: TYPE; Schema: paceline; Owner: -
--

CREATE TYPE paceline.arrival AS (
	lane bigint,
	ord bigint,
	namesake bigint,
	expires bigint,
	max_waiting bigint,
	urgency smallint,
	follows_another boolean,
	account bytea,
	route bytea,
	sender bytea,
	external_id bytea,
	routing bytea,
	sealed bytea,
	body bytea,
	key bytea,
	request bytea,
	key_expires bigint,
	max_waiting_bytes bigint
);


--
-- Name: ending; Type: TYPE; Schema: paceline; Owner: -
--

CREATE TYPE paceline.ending AS (
	seq bigint,
	state smallint,
	not_before bigint,
	provider_id bytea,
	note bytea,
	status smallint,
	reply bytea
);


--
-- Name: throttle; Type: TYPE; Schema: paceline; Owner: -
--

CREATE TYPE paceline.throttle AS (
	quota bigint,
	key bytea,
	until bigint
);


--
-- Name: accept(bigint, bigint, paceline.arrival[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.accept(me bigint, now bigint, arrivals paceline.arrival[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: admit(bigint, paceline.arrival[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.admit(base bigint, arrivals paceline.arrival[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: announce(bigint[], smallint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.announce(ids bigint[], urgencies smallint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM paceline.tell(
        ARRAY(SELECT (SELECT owner FROM paceline.lanes WHERE id = asked) FROM unnest(ids) AS asked), ids, urgencies
    );
END $$;


--
-- Name: begin_attempts(bigint, bigint, bigint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.begin_attempts(me bigint, now bigint, seqs bigint[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: change(bigint, bigint, bigint, smallint[], bigint, bytea, bytea); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.change(me bigint, now bigint, wanted bigint, targets smallint[], new_expiry bigint, provider_id bytea, note bytea) RETURNS smallint
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: check_watermark(bigint, bigint, text); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.check_watermark(node bigint, known_round bigint, reason text) RETURNS void
    LANGUAGE sql
    AS $$
    INSERT INTO paceline.settings SELECT 'restored', reason
    WHERE NOT EXISTS (SELECT FROM paceline.nodes WHERE id = node AND round >= known_round) ON CONFLICT DO NOTHING
$$;


--
-- Name: defer(bigint, bigint); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.defer(wanted bigint, until bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
DECLARE
    deferred record;
BEGIN
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET not_before = until, parked = false WHERE seq = wanted AND state + 0 = 0
    RETURNING lane, urgency INTO deferred;
    PERFORM paceline.announce(ARRAY[deferred.lane], ARRAY[deferred.urgency]);
END $$;


--
-- Name: hurry(bigint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.hurry(seqs bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: keep(paceline.ending[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.keep(receipts paceline.ending[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    INSERT INTO paceline.receipts SELECT seq, provider_id, note, status, reply FROM unnest(receipts)
    ON CONFLICT (seq) DO UPDATE SET
        provider_id = excluded.provider_id, note = excluded.note, status = excluded.status, reply = excluded.reply;
END $$;


--
-- Name: move(bigint, bigint, bigint[], smallint[], bigint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.move(me bigint, now bigint, seqs bigint[], states smallint[], waits bigint[] DEFAULT NULL::bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: move_all(bigint, bigint, bigint[], integer); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.move_all(me bigint, now bigint, seqs bigint[], state integer) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    IF cardinality(seqs) > 0 THEN
        PERFORM paceline.move(me, now, seqs, array_fill(state::smallint, ARRAY[cardinality(seqs)]));
    END IF;
END $$;


--
-- Name: noted(bigint, bytea, bytea); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.noted(seq bigint, provider_id bytea, note bytea) RETURNS paceline.ending
    LANGUAGE sql
    AS $$SELECT seq, NULL::smallint, NULL::bigint, provider_id, note, NULL::smallint, NULL::bytea$$;


--
-- Name: park(bigint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.park(seqs bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM paceline.take_turn();
    UPDATE paceline.messages SET parked = true WHERE seq = ANY (seqs) AND state + 0 = 0;
END $$;


--
-- Name: reap(bigint, bigint); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.reap(me bigint, now bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: rekey(bigint, bigint, bigint, bytea, bytea, bytea, bigint, bigint); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.rekey(me bigint, now bigint, wanted bigint, old_sealed bytea, new_sealed bytea, new_account bytea, new_lane bigint, new_ord bigint) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: release(bigint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.release(ords bigint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: settle(bigint, bigint, paceline.ending[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.settle(me bigint, now bigint, endings paceline.ending[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: shorten_waits(bigint[], bigint); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.shorten_waits(ids bigint[], until bigint) RETURNS void
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: size(bytea, bytea, bytea); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.size(routing bytea, sealed bytea, body bytea) RETURNS bigint
    LANGUAGE sql IMMUTABLE
    AS $$SELECT length(routing)::bigint + length(sealed) + length(body)$$;


--
-- Name: take_turn(); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.take_turn() RETURNS void
    LANGUAGE sql
    AS $$SELECT pg_advisory_xact_lock(1885430629, 1)$$;


--
-- Name: tell(bigint[], bigint[], smallint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.tell(owners bigint[], ids bigint[], urgencies smallint[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
BEGIN
    PERFORM pg_notify('paceline_' || owner, string_agg(concat(id, ' ', urgency), ','))
    FROM unnest(owners, ids, urgencies) WITH ORDINALITY AS news(owner, id, urgency) WHERE owner IS NOT NULL
    GROUP BY owner, ordinality / 300;
END $$;


--
-- Name: tidy(bigint, bigint, bigint, integer); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.tidy(me bigint, now bigint, cutoff bigint, batch integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: unpark(bigint, integer); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.unpark(id bigint, batch integer) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: witness(bigint, bigint, bigint, bytea, bigint[], smallint[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.witness(me bigint, now bigint, proved bigint, theirs bytea, seqs bigint[], states smallint[]) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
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


--
-- Name: work(bigint, bigint, double precision, bigint, paceline.arrival[], bigint[], paceline.ending[], paceline.throttle[]); Type: FUNCTION; Schema: paceline; Owner: -
--

CREATE FUNCTION paceline.work(me bigint, this_round bigint, lease_seconds double precision, now bigint, arrivals paceline.arrival[], beginnings bigint[], endings paceline.ending[], throttles paceline.throttle[]) RETURNS bigint[]
    LANGUAGE plpgsql
    AS $$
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


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: accounts; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.accounts (
    account bytea NOT NULL,
    in_line bigint NOT NULL,
    is_proven boolean NOT NULL,
    bytes_in_line bigint DEFAULT 0 NOT NULL
);


--
-- Name: businesses; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.businesses (
    sender bigint NOT NULL,
    business bytea NOT NULL,
    updated bigint NOT NULL
);


--
-- Name: counts; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.counts (
    state smallint NOT NULL,
    messages bigint DEFAULT 0 NOT NULL
);


--
-- Name: events; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.events (
    provider_id bytea NOT NULL,
    event bytea NOT NULL
);


--
-- Name: idempotency; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.idempotency (
    key bytea NOT NULL,
    request bytea NOT NULL,
    expires bigint NOT NULL,
    seq bigint,
    node bigint,
    token bigint,
    answer bytea
);


--
-- Name: lanes; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.lanes (
    id bigint NOT NULL,
    owner bigint NOT NULL,
    in_line bigint NOT NULL,
    account bytea NOT NULL,
    route bytea NOT NULL,
    sender bytea NOT NULL
)
WITH (fillfactor='70');


--
-- Name: messages; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.messages (
    seq bigint NOT NULL,
    lane bigint NOT NULL,
    updated bigint NOT NULL,
    expires bigint NOT NULL,
    not_before bigint DEFAULT 0 NOT NULL,
    ord bigint,
    namesake bigint,
    node bigint,
    attempts integer DEFAULT 0 NOT NULL,
    state smallint DEFAULT 0 NOT NULL,
    urgency smallint NOT NULL,
    held boolean NOT NULL,
    account bytea NOT NULL,
    route bytea NOT NULL,
    sender bytea NOT NULL,
    external_id bytea,
    routing bytea NOT NULL,
    sealed bytea,
    body bytea NOT NULL,
    parked boolean DEFAULT false NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='100000');


--
-- Name: meta; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.meta (
    version integer NOT NULL,
    secret_check bytea NOT NULL,
    fleet text NOT NULL,
    last_seq bigint DEFAULT 0 NOT NULL
);


--
-- Name: nodes; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.nodes (
    id bigint NOT NULL,
    is_alive boolean DEFAULT true NOT NULL,
    is_draining boolean DEFAULT true NOT NULL,
    expires timestamp with time zone NOT NULL,
    reaps_from timestamp with time zone DEFAULT '-infinity'::timestamp with time zone NOT NULL,
    round bigint DEFAULT 0 NOT NULL,
    result bigint[],
    holds text
);


--
-- Name: receipts; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.receipts (
    seq bigint NOT NULL,
    provider_id bytea,
    note bytea,
    status smallint,
    reply bytea
);


--
-- Name: settings; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.settings (
    name text NOT NULL,
    value text NOT NULL
);


--
-- Name: throttles; Type: TABLE; Schema: paceline; Owner: -
--

CREATE TABLE paceline.throttles (
    quota bigint NOT NULL,
    key bytea NOT NULL,
    until bigint NOT NULL
);


--
-- Data for Name: accounts; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.accounts (account, in_line, is_proven, bytes_in_line) FROM stdin;
\\x6b65795f3837623034653538393631663961393964383533643430343661306235623739	1	t	490
\.


--
-- Data for Name: businesses; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.businesses (sender, business, updated) FROM stdin;
-2239253339564612982	\\x73616e64626f78	1799089964257462
\.


--
-- Data for Name: counts; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.counts (state, messages) FROM stdin;
3	0
4	0
5	0
6	0
1	0
2	1
0	1
\.


--
-- Data for Name: events; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.events (provider_id, event) FROM stdin;
\.


--
-- Data for Name: idempotency; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.idempotency (key, request, expires, seq, node, token, answer) FROM stdin;
\\xdc7587662cba6cf1cc4648d9c0b997639f66f4629290cdbade37fbf8cb3d6d6f	\\x238973244b14d5599c222f3dfee11eea5f248360a1720acd602d2a71e75aac19	8106289964242994	1799089964243308	\N	\N	\N
\\x4007d0633f27ac467a082e8c50ef3b7e966ea11b2ca82efba465d6a1a0e53270	\\x7b03fb0a282d5f2ceff6550f346f34d6e08597de903b3453d3155aaa3cf9ef36	8106289965269327	1799089965269619	\N	\N	\N
\.


--
-- Data for Name: lanes; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.lanes (id, owner, in_line, account, route, sender) FROM stdin;
-774892010063529783	107912681024244595	1	\\x6b65795f3837623034653538393631663961393964383533643430343661306235623739	\\x504f5354202f76322f77686174736170702f6d65737361676573	\\x2b3135353530313030303031
\.


--
-- Data for Name: messages; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.messages (seq, lane, updated, expires, not_before, ord, namesake, node, attempts, state, urgency, held, account, route, sender, external_id, routing, sealed, body, parked) FROM stdin;
1799089964243308	-774892010063529783	1799089964258653	4952689964243004	1799089964257262	-8162097308822892712	6472892264159608546	107912681024244595	1	2	5	f	\\x6b65795f3837623034653538393631663961393964383533643430343661306235623739	\\x504f5354202f76322f77686174736170702f6d65737361676573	\\x2b3135353530313030303031	\\x73656e74	\\x04504f5354152f76322f77686174736170702f6d65737361676573020673656e6465720c2b313535353031303030303109726563697069656e740c2b3135353530323030303031010100	\N	\\x7b2266726f6d223a222b3135353530313030303031222c22746f223a222b3135353530323030303031222c2274797065223a2274657874222c2265787465726e616c4964223a2273656e74227d	f
1799089965269619	-774892010063529783	1799089965269619	4952689965269338	0	-8162097308822892712	-5114020993650820926	\N	0	0	5	f	\\x6b65795f3837623034653538393631663961393964383533643430343661306235623739	\\x504f5354202f76322f77686174736170702f6d65737361676573	\\x2b3135353530313030303031	\\x77616974696e67	\\x04504f5354152f76322f77686174736170702f6d65737361676573020673656e6465720c2b313535353031303030303109726563697069656e740c2b3135353530323030303031010100	\\x67feefdfc33abf1ba2c4cee59733d3d20000000000000000000000014249e637378a12449ae61bb8a711c35f9124cf887f57164581eea94f2260f61a02e3f3a3ef29c5204bc092a13ea7702ab999ad6911af694d6c87f6d97ac02df4d7d5e8ca2b789e09d7444fb523d9bd10a5d3aa81d6480092e58848c2507a3645d1946dcb51fb39a26f8d311be1ca931dcf977acffd3bca8dc3710fdea09d6c5838baeb3ad932d151729f7c0c62ec9948a874a129ccfb04be91fcbad851ed9e4ca73a85c20332fcfa2f3a72868d6fb6ed95f1f4517247165b0811e35e3fe8e5a3669255c8b36b85ab2b1a107d06eaace6440a17cb2bbb52305a22cd3bfd5b92d1509e1b2f0653b6c57dbf6acc97d117d5d6ae9f3da6428f09c39fb984c60d9f97d76db10319d88717f9fea86000476fb5b176d34ff42b7ff37324b14ca585d6158de63082af55c96f4b3abbd2bef902b23c9f254b	\\x7b2266726f6d223a222b3135353530313030303031222c22746f223a222b3135353530323030303031222c2274797065223a2274657874222c2265787465726e616c4964223a2277616974696e67227d	f
\.


--
-- Data for Name: meta; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.meta (version, secret_check, fleet, last_seq) FROM stdin;
3	\\x874c60dea1401b01ca13044b3f4e77bab1e3dcda01045d5830a762cf8cd4d2d5	paceline serve	1799089965269619
\.


--
-- Data for Name: nodes; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.nodes (id, is_alive, is_draining, expires, reaps_from, round, result, holds) FROM stdin;
107912681024244595	t	f	2027-01-04 19:12:45.281938+00	2027-01-04 19:12:45.759552+00	9	{1799089965269619}	{"halted":{},"outage":null,"parked":{},"stopped":{},"throttled":{}}
\.


--
-- Data for Name: receipts; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.receipts (seq, provider_id, note, status, reply) FROM stdin;
1799089964243308	\\x3030303636343433343633636439366366323766346136393563303339303830	\N	200	\\x7b2263726561746554696d65223a22323032372d30312d30345431393a31323a34342e3235365a222c2265787465726e616c4964223a2273656e74222c2266726f6d223a222b3135353530313030303031222c226964223a223030303636343433343633636439366366323766346136393563303339303830222c22737461747573223a226163636570746564222c22746f223a222b3135353530323030303031222c2274797065223a2274657874222c22776162614964223a2273616e64626f78227d
\.


--
-- Data for Name: settings; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.settings (name, value) FROM stdin;
paused	[{"account":null,"sender":null}]
\.


--
-- Data for Name: throttles; Type: TABLE DATA; Schema: paceline; Owner: -
--

COPY paceline.throttles (quota, key, until) FROM stdin;
\.


--
-- Name: accounts accounts_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.accounts
    ADD CONSTRAINT accounts_pkey PRIMARY KEY (account);


--
-- Name: businesses businesses_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.businesses
    ADD CONSTRAINT businesses_pkey PRIMARY KEY (sender);


--
-- Name: counts counts_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.counts
    ADD CONSTRAINT counts_pkey PRIMARY KEY (state);


--
-- Name: events events_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (provider_id);


--
-- Name: idempotency idempotency_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.idempotency
    ADD CONSTRAINT idempotency_pkey PRIMARY KEY (key);


--
-- Name: lanes lanes_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.lanes
    ADD CONSTRAINT lanes_pkey PRIMARY KEY (id);


--
-- Name: messages messages_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.messages
    ADD CONSTRAINT messages_pkey PRIMARY KEY (seq);


--
-- Name: nodes nodes_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.nodes
    ADD CONSTRAINT nodes_pkey PRIMARY KEY (id);


--
-- Name: receipts receipts_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.receipts
    ADD CONSTRAINT receipts_pkey PRIMARY KEY (seq);


--
-- Name: settings settings_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.settings
    ADD CONSTRAINT settings_pkey PRIMARY KEY (name);


--
-- Name: throttles throttles_pkey; Type: CONSTRAINT; Schema: paceline; Owner: -
--

ALTER TABLE ONLY paceline.throttles
    ADD CONSTRAINT throttles_pkey PRIMARY KEY (quota, key);


--
-- Name: businesses_by_time; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX businesses_by_time ON paceline.businesses USING btree (updated);


--
-- Name: idempotency_expiry; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX idempotency_expiry ON paceline.idempotency USING btree (expires);


--
-- Name: idempotency_in_progress; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX idempotency_in_progress ON paceline.idempotency USING btree (node) WHERE ((seq IS NULL) AND (answer IS NULL));


--
-- Name: lanes_by_owner; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX lanes_by_owner ON paceline.lanes USING btree (owner);


--
-- Name: messages_by_state; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_by_state ON paceline.messages USING btree (state, seq);


--
-- Name: messages_expiry; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_expiry ON paceline.messages USING btree (expires) WHERE (state = 0);


--
-- Name: messages_front; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_front ON paceline.messages USING btree (lane, urgency, seq, not_before) WHERE ((state = 0) AND (NOT held) AND (NOT parked));


--
-- Name: messages_in_order; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_in_order ON paceline.messages USING btree (ord, seq) WHERE ((state < 2) AND (ord IS NOT NULL));


--
-- Name: messages_namesakes; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_namesakes ON paceline.messages USING btree (namesake, seq) WHERE (namesake IS NOT NULL);


--
-- Name: messages_parked; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX messages_parked ON paceline.messages USING btree (lane, urgency, seq) WHERE parked;


--
-- Name: receipts_by_provider; Type: INDEX; Schema: paceline; Owner: -
--

CREATE INDEX receipts_by_provider ON paceline.receipts USING btree (sha256(provider_id)) WHERE (provider_id IS NOT NULL);


--
-- PostgreSQL database dump complete
--


