//! The scenarios that run against every store. A new scenario must also be listed in `suite!`.

pub mod admission;
pub mod delivery;
pub mod randomised;
pub mod rekey;
pub mod settings;
pub mod webhooks;
