//! Defines a quota's `cost`, which is the number of units that a request reserves, as a sum of terms.

use std::fmt;

use http::HeaderName;

use crate::request::json::Pointer;

/// The terms of a quota's `cost`.
#[derive(Clone, Debug)]
pub struct Cost(pub(crate) Vec<CostTerm>);

#[derive(Clone, Debug)]
pub(crate) struct CostTerm {
    pub source: CostSource,
    /// The units when the request lacks the source. Without them such a request is refused.
    pub default: Option<u32>,
}

#[derive(Clone, Debug)]
pub(crate) enum CostSource {
    Fixed(u32),
    /// A number in the JSON body.
    Json(Pointer),
    /// The length of an array in the JSON body.
    Length(Pointer),
    Header(HeaderName),
    /// One unit for each so many bytes of the body.
    BodyBytes(u32),
}

impl Cost {
    /// Returns the sum of the terms that are the same for every request.
    fn fixed(&self) -> u32 {
        let units = |term: &CostTerm| if let CostSource::Fixed(units) = term.source { units } else { 0 };
        self.0.iter().map(units).fold(0, u32::saturating_add)
    }

    /// Returns the cost of a request that has none of the terms, such as a stored request that was accepted before its
    /// quota had this `cost`.
    pub(crate) fn assumed(&self) -> u32 {
        self.0.iter().filter_map(|term| term.default).fold(self.fixed(), u32::saturating_add).max(1)
    }
}

impl fmt::Display for CostSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(units) => write!(f, "{units}"),
            Self::Json(pointer) => write!(f, "the number {pointer} of the JSON body"),
            Self::Length(pointer) => write!(f, "the length of the array {pointer} of the JSON body"),
            Self::Header(name) => write!(f, "the number in the header {name}"),
            Self::BodyBytes(bytes) => write!(f, "1 for each {bytes} bytes of the body"),
        }
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, CostTerm { source, default }) in self.0.iter().enumerate() {
            write!(f, "{}{source}", if index == 0 { "" } else { ", plus " })?;
            if let Some(default) = default {
                write!(f, " (or else {default})")?;
            }
        }
        Ok(())
    }
}
