//! Helpers for rusqlite: running statements through its cache, reading typed columns, and converting its errors.

use paceline_core::time::Wall;
use rusqlite::types::{FromSql, Type};
use rusqlite::{Connection, Error, OptionalExtension, Params, Result, Row, ToSql, ffi};

use crate::message::{Lane, Routing, State};
use crate::store::{StoreError, StoreErrorKind};

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        // A disk quota, or a limit on the size of files, shows as a failed write and not as a full disk.
        let space_codes = [ffi::SQLITE_FULL, ffi::SQLITE_IOERR_WRITE, ffi::SQLITE_IOERR_SHMSIZE];
        let lacks_space = error.sqlite_error().is_some_and(|error| space_codes.contains(&error.extended_code.get()));
        Self::wrap(error).with_kind(if lacks_space { StoreErrorKind::OutOfSpace } else { StoreErrorKind::Other })
    }
}

/// Runs statements through the connection's cache of prepared statements.
pub(super) trait CachedQueries {
    /// Returns the number of rows changed.
    fn execute_cached(&self, sql: &str, params: impl Params) -> Result<usize>;

    /// Reads the first row, if there is any.
    fn query_opt<T>(&self, sql: &str, params: impl Params, read: impl FnOnce(&Row) -> Result<T>) -> Result<Option<T>>;

    fn query_all<T>(&self, sql: &str, params: impl Params, read: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>>;

    /// Reads a value from the table `meta`.
    fn meta<T: FromSql>(&self, name: &str) -> Result<Option<T>> {
        self.query_opt("SELECT value FROM meta WHERE name = ?", [name], |row| row.get(0))
    }

    fn set_meta(&self, name: &str, value: impl ToSql) -> Result<()> {
        self.execute_cached("INSERT INTO meta VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2", (name, value))?;
        Ok(())
    }
}

impl CachedQueries for Connection {
    fn execute_cached(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.prepare_cached(sql)?.execute(params)
    }

    fn query_opt<T>(&self, sql: &str, params: impl Params, read: impl FnOnce(&Row) -> Result<T>) -> Result<Option<T>> {
        self.prepare_cached(sql)?.query_row(params, read).optional()
    }

    fn query_all<T>(&self, sql: &str, params: impl Params, read: impl FnMut(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.prepare_cached(sql)?.query_map(params, read)?.collect()
    }
}

pub(super) fn wall(row: &Row, column: usize) -> Result<Wall> {
    row.get::<_, i64>(column).map(|micros| Wall(micros.unsigned_abs()))
}

pub(super) fn state(row: &Row, column: usize) -> Result<State> {
    let number: u8 = row.get(column)?;
    State::ALL.get(usize::from(number)).copied().ok_or(Error::IntegralValueOutOfRange(column, number.into()))
}

pub(super) fn text<T: for<'a> From<&'a str>>(row: &Row, column: usize) -> Result<T> {
    Ok(row.get_ref(column)?.as_str()?.into())
}

pub(super) fn routing(row: &Row, column: usize) -> Result<Routing> {
    Routing::decode(row.get_ref(column)?.as_blob()?)
        .map_err(|error| Error::FromSqlConversionFailure(column, Type::Blob, error.into()))
}

/// Reads the columns `account, route, sender`, of which `first` is the first.
pub(super) fn lane(row: &Row, first: usize) -> Result<Lane> {
    Ok(Lane { account: text(row, first)?, route: text(row, first + 1)?, sender: text(row, first + 2)? })
}
