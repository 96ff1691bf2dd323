//! The plans that were given out while running.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use paceline_core::plans::Plans;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::{Folder, write_durably};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<P> {
    version: u32,
    plans: P,
}

pub(crate) struct PlanFile {
    path: PathBuf,
    /// The revision that is on disk.
    saved: Mutex<u64>,
}

impl PlanFile {
    pub fn open(folder: &Folder) -> Result<(Self, Plans)> {
        let path = folder.file("plans.json");
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Plans::default()),
            bytes => {
                let Stored { version, plans } = serde_json::from_slice(&bytes?).context("it is damaged")?;
                ensure!(
                    version <= VERSION,
                    "it has format version {version}, from a newer paceline; this one reads version {VERSION}"
                );
                serde_json::from_value(plans).context("it is damaged")
            }
        };
        let plans = read().with_context(|| format!("cannot read {}, and left it as it is", path.display()))?;
        Ok((Self { path, saved: Mutex::new(plans.revision()) }, plans))
    }

    /// Writes the plans, if they have changed.
    pub fn save(&self, plans: &RwLock<Plans>) -> std::io::Result<()> {
        let (mut saved, plans) = (self.saved.lock(), plans.read());
        let revision = plans.revision();
        if revision != *saved {
            let bytes = serde_json::to_vec(&Stored { version: VERSION, plans: &*plans })?;
            drop(plans);
            write_durably(&self.path, &bytes)?;
            *saved = revision;
        }
        Ok(())
    }
}
