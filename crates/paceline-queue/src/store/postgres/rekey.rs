//! Gives an account's messages a new credential.
//!
//! The database does not have the secret, so the headers are read, sealed anew here, and written back. The write is a
//! compare-and-swap on the old headers, so a message that has changed meanwhile is left alone.

use super::{Postgres, rows, values};
use crate::message::{Lane, Seq, State};
use crate::store::{Rekey, RekeyBatch, Result};

/// The most messages in a batch. It is small, because each message takes several statements under the lock that all
/// writes share.
const BATCH: usize = 100;
/// How many messages, of any account, one statement looks through.
const SCAN: i64 = 5_000;

/// Selects the account's first messages in a stretch of the index, and then one row that holds only the stretch's last
/// `seq`. Messages that are sending are selected together with the waiting ones.
const PAGE: &str = "
    WITH stretch AS MATERIALIZED (
        SELECT seq, account FROM (
            (SELECT seq, account FROM paceline.messages
             WHERE (state, seq) > ($1::smallint, $2::bigint) AND state <= $1 ORDER BY state, seq LIMIT $4)
            UNION ALL
            SELECT seq, account FROM paceline.messages WHERE $1 = 0 AND state = 1 AND seq + 0 > $2
        ) AS found ORDER BY seq LIMIT $4
    )
    (SELECT seq, own.account, route, sender, routing, ord, sealed
     FROM (SELECT seq FROM stretch WHERE account = $3 ORDER BY seq LIMIT $5) AS wanted
     JOIN paceline.messages AS own USING (seq) ORDER BY seq)
    UNION ALL
    SELECT max(seq), NULL, NULL, NULL, NULL, NULL, NULL FROM stretch";

const MOVE: &str = "
    SELECT paceline.rekey($1, $2, seq, old, new, $3, lane, ord)
    FROM unnest($4::bigint[], $5::bytea[], $6::bytea[], $7::bigint[], $8::bigint[]) AS moved(seq, old, new, lane, ord)";

/// The array parameters of [`MOVE`], with one element in each for every message.
#[derive(Default)]
struct Moves {
    seqs: Vec<Seq>,
    old_sealed: Vec<Vec<u8>>,
    new_sealed: Vec<Vec<u8>>,
    lanes: Vec<i64>,
    ords: Vec<Option<i64>>,
}

impl Postgres {
    pub(super) async fn rekey_batch(&self, rekey: &Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        let from = Vec::from(rekey.from.as_bytes());
        let mut page = self.query(PAGE, values![state as i16, after, from, SCAN, BATCH as i64]).await?;
        let end_of_stretch = page.pop().and_then(|row| row.get("seq"));
        let next = if page.len() == BATCH { Some(page[BATCH - 1].get("seq")) } else { end_of_stretch };

        let mut moves = Moves::default();
        for row in &page {
            let Some(old) = row.get::<_, Option<Vec<u8>>>("sealed") else { continue };
            let Some(new) = (rekey.reseal)(&old) else { continue };
            let old_lane = rows::lane(row);
            let lane = Lane { account: rekey.to.clone(), ..old_lane.clone() }.id();
            // The column `ord` depends on the lane, and so must be computed anew. The ordering key itself is stored
            // only as one of the message's routing keys.
            let ord: Option<i64> = row.get("ord");
            let keys = rows::routing(row)?.keys;
            let value = keys.iter().map(|(_, value)| value).find(|value| Some(rows::ord(old_lane.id(), value)) == ord);
            moves.seqs.push(row.get("seq"));
            moves.old_sealed.push(old);
            moves.new_sealed.push(new);
            moves.lanes.push(lane);
            moves.ords.push(value.map(|value| rows::ord(lane, value)).or(ord));
        }
        let Moves { seqs, old_sealed, new_sealed, lanes, ords } = moves;
        let to = Vec::from(rekey.to.as_bytes());
        let values = values![self.node.id, self.now(), to, seqs, old_sealed, new_sealed, lanes, ords];
        let results = self.query(MOVE, values).await?;
        let count = |wanted| results.iter().filter(|row| row.get::<_, Option<bool>>(0) == Some(wanted)).count() as u64;
        Ok(RekeyBatch { moved: count(true), left: count(false), next })
    }
}
