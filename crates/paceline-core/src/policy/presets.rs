//! Embeds the built-in policies and error templates. Presets are data, and these lists are all that the core knows
//! about any provider.

/// Each preset's name and text.
pub const PRESETS: &[(&str, &str)] = &[
    ("ycloud", include_str!("../../presets/ycloud.toml")),
    ("whatsapp-cloud", include_str!("../../presets/whatsapp-cloud.toml")),
];

/// The name and the template of each provider's shape for `[responses] errors`.
pub(super) const ERROR_TEMPLATES: &[(&str, &str)] = &[("ycloud", include_str!("../../presets/errors/ycloud.toml"))];

/// The providers whose response format the gateway can imitate for a queued request.
pub(super) const QUEUED_REPLIES: &[&str] = &["ycloud"];

/// Returns the text of the preset called `name`.
pub fn preset(name: &str) -> Option<&'static str> {
    PRESETS.iter().find(|(known, _)| *known == name).map(|(_, text)| *text)
}
