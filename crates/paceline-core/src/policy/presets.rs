//! The built-in policies.

/// Each preset's name and text.
pub const PRESETS: &[(&str, &str)] = &[
    ("ycloud", include_str!("../../presets/ycloud.toml")),
    ("whatsapp-cloud", include_str!("../../presets/whatsapp-cloud.toml")),
];

/// The text of the preset called `name`.
pub fn preset(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|(known, _)| *known == name).map(|(_, text)| *text)
}
