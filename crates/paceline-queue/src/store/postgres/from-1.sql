-- From format version 1 to 2.

CREATE INDEX receipts_by_provider ON paceline.receipts (sha256(provider_id)) WHERE provider_id IS NOT NULL;

-- `witness`, unless another message has the provider's id. The index holds digests, because an id may be too long for it.
CREATE FUNCTION paceline.witness_unclaimed(
    me bigint, now bigint, proved bigint, theirs bytea, seqs bigint[], states smallint[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM paceline.take_turn();
    IF EXISTS (SELECT FROM paceline.receipts WHERE provider_id IS NOT NULL AND sha256(provider_id) = sha256(theirs)) THEN
        RETURN true;
    END IF;
    RETURN paceline.witness(me, now, proved, theirs, seqs, states);
END $$;
