//! Giving messages another credential. Headers are sealed anew here, since the database has no secret.

use super::{Postgres, rows, values};
use crate::message::{Lane, Seq, State};
use crate::store::{Rekey, RekeyBatch, Result};

/// Each message is moved by statements of its own, under the lock that all writes share.
const BATCH: usize = 100;
/// How many messages of other accounts one statement looks through.
const SCAN: i64 = 5_000;

/// The account's first messages in a stretch of the index, and then a row with the stretch's end alone. A message that
/// is sending comes with those that are waiting.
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

impl Postgres {
    pub(super) async fn rekey_batch(&self, rekey: &Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        let from = Vec::from(rekey.from.as_bytes());
        let mut page = self.query(PAGE, values![state as i16, after, from, SCAN, BATCH as i64]).await?;
        let end_of_stretch = page.pop().and_then(|row| row.get("seq"));
        let next = if page.len() == BATCH { Some(page[BATCH - 1].get("seq")) } else { end_of_stretch };

        let mut moves = Vec::new();
        for row in &page {
            let Some(old) = row.get::<_, Option<Vec<u8>>>("sealed") else { continue };
            let Some(new) = (rekey.reseal)(&old) else { continue };
            let old_lane = rows::lane(row);
            let lane = Lane { account: rekey.to.clone(), ..old_lane.clone() }.id();
            // The value of `ordered_by` is stored only as one of the message's keys.
            let ord: Option<i64> = row.get("ord");
            let keys = rows::routing(row)?.keys;
            let value = keys.iter().map(|(_, value)| value).find(|value| Some(rows::ord(old_lane.id(), value)) == ord);
            moves.push((row.get::<_, Seq>("seq"), old, new, lane, value.map(|value| rows::ord(lane, value)).or(ord)));
        }
        let (seqs, olds, notified_lanes, lanes, ords): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            moves.into_iter().collect();
        let to = Vec::from(rekey.to.as_bytes());
        let results =
            self.query(MOVE, values![self.node.id, self.now(), to, seqs, olds, notified_lanes, lanes, ords]).await?;
        let count = |wanted| results.iter().filter(|row| row.get::<_, Option<bool>>(0) == Some(wanted)).count() as u64;
        Ok(RekeyBatch { moved: count(true), left: count(false), next })
    }
}
