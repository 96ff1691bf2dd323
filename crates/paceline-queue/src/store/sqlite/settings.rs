//! The small tables that steer the drain: `settings`, `throttles`, `proven` and `businesses`.
//!
//! The writer keeps nothing about these tables in memory, so a connection is all that they need.

use std::collections::BTreeMap;

use paceline_core::claim::QuotaId;
use paceline_core::time::Wall;
use rusqlite::{Connection, Result, Row};

use super::sql::{CachedQueries, text, wall};
use super::to_micros;
use crate::message::StoredThrottle;

/// The statements behind [`SettingsStore`](crate::store::SettingsStore).
pub(super) struct SettingsTables<'db>(pub &'db Connection);

impl SettingsTables<'_> {
    fn value(&self, name: &str) -> Result<Option<String>> {
        self.0.query_opt("SELECT value FROM settings WHERE name = ?", [name], |row| row.get(0))
    }

    pub fn get(&self, names: &[&str]) -> Result<BTreeMap<String, String>> {
        let mut settings = BTreeMap::new();
        for &name in names {
            if let Some(value) = self.value(name)? {
                settings.insert(name.into(), value);
            }
        }
        Ok(settings)
    }

    pub fn swap(&self, name: &str, before: Option<String>, after: Option<String>) -> Result<bool> {
        if self.value(name)? != before {
            return Ok(false);
        }
        match after {
            Some(value) => self.0.execute_cached("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))?,
            None => self.0.execute_cached("DELETE FROM settings WHERE name = ?", [name])?,
        };
        Ok(true)
    }

    pub fn throttles(&self, now: Wall) -> Result<Vec<StoredThrottle>> {
        let read =
            |row: &Row| Ok(StoredThrottle { quota: QuotaId(row.get(0)?), key: text(row, 1)?, until: wall(row, 2)? });
        self.0.query_all("SELECT quota, key, until FROM throttles WHERE until > ?", [to_micros(now)], read)
    }

    /// Stores these pauses. A stored pause that lasts longer is kept.
    pub fn extend_throttles(&self, throttles: &[StoredThrottle]) -> Result<()> {
        for StoredThrottle { quota, key, until } in throttles {
            let sql = "INSERT INTO throttles VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET until = max(until, ?3)";
            self.0.execute_cached(sql, (quota.0, key.as_str(), to_micros(*until)))?;
        }
        Ok(())
    }

    pub fn shorten_throttles(&self, throttles: &[StoredThrottle]) -> Result<()> {
        for StoredThrottle { quota, key, until } in throttles {
            let sql = "UPDATE throttles SET until = min(until, ?) WHERE quota = ? AND key = ?";
            self.0.execute_cached(sql, (to_micros(*until), quota.0, key.as_str()))?;
        }
        Ok(())
    }

    pub fn proven_accounts(&self) -> Result<Vec<String>> {
        self.0.query_all("SELECT account FROM proven", [], |row| row.get(0))
    }

    pub fn set_business(&self, sender: i64, business: &str, now: Wall) -> Result<()> {
        let sql = "INSERT OR REPLACE INTO businesses VALUES (?, ?, ?)";
        self.0.execute_cached(sql, (sender, business, to_micros(now)))?;
        Ok(())
    }

    pub fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT sender, business FROM businesses WHERE updated >= ?";
        self.0.query_all(sql, [to_micros(since)], |row| row.try_into())
    }
}
