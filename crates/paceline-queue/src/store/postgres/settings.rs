//! [`SettingsStore`] for PostgreSQL. Each change is a single statement, and so needs no lock between nodes.

use std::collections::BTreeMap;

use async_trait::async_trait;
use paceline_core::claim::QuotaId;
use paceline_core::time::Wall;
use tokio_postgres::Row;

use super::{Postgres, Values, rows, values};
use crate::message::StoredThrottle;
use crate::store::{Result, SettingsStore, to_micros};

#[async_trait]
impl SettingsStore for Postgres {
    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>> {
        let sql = "SELECT name, value FROM paceline.settings WHERE name = ANY ($1)";
        let rows = self.query(sql, values![names.to_vec()]).await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool> {
        let (sql, values): (_, Values) = match (before, after) {
            (None, None) => return Ok(!self.settings(&[name]).await?.contains_key(name)),
            (None, Some(after)) => {
                ("INSERT INTO paceline.settings VALUES ($1, $2) ON CONFLICT DO NOTHING", values![name, after])
            }
            (Some(before), None) => {
                ("DELETE FROM paceline.settings WHERE name = $1 AND value = $2", values![name, before])
            }
            (Some(before), Some(after)) => {
                ("UPDATE paceline.settings SET value = $3 WHERE name = $1 AND value = $2", values![name, before, after])
            }
        };
        Ok(!self.query(format!("{sql} RETURNING true"), values).await?.is_empty())
    }

    async fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        let sql = "SELECT quota, key, until FROM paceline.throttles WHERE until > $1";
        let throttle = |row: &Row| StoredThrottle {
            quota: QuotaId(row.get::<_, i64>(0) as u32),
            key: rows::text(row.get(1)),
            until: rows::wall(row.get(2)),
        };
        Ok(self.query(sql, values![self.now()]).await?.iter().map(throttle).collect())
    }

    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()> {
        for StoredThrottle { quota, key, until } in throttles {
            let sql = "UPDATE paceline.throttles SET until = least(until, $3) WHERE quota = $1 AND key = $2";
            self.execute(sql, values![i64::from(quota.0), Vec::from(key.as_bytes()), to_micros(until)]).await?;
        }
        Ok(())
    }

    async fn proven_accounts(&self) -> Result<Vec<String>> {
        let rows = self.query("SELECT account FROM paceline.accounts WHERE is_proven", values![]).await?;
        Ok(rows.iter().map(|row| rows::text(row.get(0))).collect())
    }

    async fn set_business(&self, sender: i64, business: String) -> Result<()> {
        let sql = "INSERT INTO paceline.businesses VALUES ($1, $2, $3)
                   ON CONFLICT (sender) DO UPDATE SET business = $2, updated = $3";
        self.execute(sql, values![sender, business.into_bytes(), self.now()]).await
    }

    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT sender, business FROM paceline.businesses WHERE updated >= $1";
        let rows = self.query(sql, values![to_micros(since)]).await?;
        Ok(rows.iter().map(|row| (row.get(0), rows::text(row.get(1)))).collect())
    }
}
