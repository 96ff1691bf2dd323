-- From format version 1 to 2.

CREATE INDEX receipts_by_provider ON paceline.receipts (sha256(provider_id)) WHERE provider_id IS NOT NULL;
