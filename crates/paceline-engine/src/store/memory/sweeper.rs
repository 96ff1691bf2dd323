//! One thread that sweeps every table in the process, so that memory falls back even when no request comes.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Memory;

/// The thread runs for as long as this is not empty.
static TABLES: Mutex<Vec<Weak<Memory>>> = Mutex::new(Vec::new());

pub(super) fn register(table: &Arc<Memory>) {
    let mut tables = TABLES.lock();
    tables.push(Arc::downgrade(table));
    if tables.len() == 1 {
        std::thread::Builder::new().name("paceline-sweep".into()).spawn(run).expect("a thread can be started");
    }
}

fn run() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let live: Vec<Arc<Memory>> = {
            let mut tables = TABLES.lock();
            tables.retain(|table| table.strong_count() > 0);
            if tables.is_empty() {
                return;
            }
            tables.iter().filter_map(Weak::upgrade).collect()
        };
        live.iter().for_each(|table| table.sweep());
    }
}
