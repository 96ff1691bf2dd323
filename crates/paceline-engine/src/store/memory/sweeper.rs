//! The background thread that evicts idle keys.
//!
//! Evicting on access alone would never free the memory of keys that stop coming. One thread therefore sweeps every
//! table in the process once a second. The registry holds weak references, so it keeps no table alive.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::CounterTable;

/// The registry of tables to sweep. The thread runs for as long as the registry is not empty.
static TABLES: Mutex<Vec<Weak<CounterTable>>> = Mutex::new(Vec::new());

/// Adds a table to the registry, and starts the thread if it is not running.
pub(super) fn register(table: &Arc<CounterTable>) {
    let mut tables = TABLES.lock();
    tables.push(Arc::downgrade(table));
    if tables.len() == 1 {
        std::thread::Builder::new().name("paceline-sweep".into()).spawn(run).expect("a thread can be started");
    }
}

fn run() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let live: Vec<Arc<CounterTable>> = {
            let mut tables = TABLES.lock();
            tables.retain(|table| table.strong_count() > 0);
            if tables.is_empty() {
                return;
            }
            tables.iter().filter_map(Weak::upgrade).collect()
        };
        for table in &live {
            table.sweep();
        }
    }
}
