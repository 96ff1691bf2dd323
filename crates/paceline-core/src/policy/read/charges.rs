//! Reads a quota's `cost`, `settle` and `count`, and the matches that `throttled_by` and `halt_on` share with `count`.

use std::ops::RangeInclusive;

use super::Field;
use super::keys::{pointer, pointers};
use super::settings::header_name;
use crate::answer::{AnswerMatch, Condition, SettleRule, TrueCost};
use crate::policy::{Cost, CostSource, CostTerm};

const COST_SOURCES: [&str; 4] = ["json", "length", "header", "body_bytes"];
const MATCH_FIELDS: [&str; 5] = ["status", "header", "json", "values", "contains"];

pub(super) fn cost(field: Field) -> Cost {
    Cost(field.non_empty_items("term, such as `{ json = \"/max_tokens\" }`").filter_map(cost_term).collect())
}

fn cost_term(term: Field) -> Option<CostTerm> {
    let units = |field: Field| field.number(0..=u32::MAX);
    if term.is_text() {
        return term.expected("a number, a term such as `{ json = \"/max_tokens\" }`, or a list of those");
    }
    if !term.is_table() {
        return Some(CostTerm { source: CostSource::Fixed(units(term)?), default: None });
    }
    term.deny_unknown_fields(&["json", "length", "header", "body_bytes", "default"]);
    let mut given = COST_SOURCES.iter().filter_map(|name| term.get(name));
    let (Some(field), None) = (given.next(), given.next()) else {
        return term
            .fail("a term has exactly one of `json`, `length`, `header` and `body_bytes`; list several to add them");
    };
    let source = match field.name() {
        "json" => CostSource::Json(pointer(field)?),
        "length" => CostSource::Length(pointer(field)?),
        "header" => CostSource::Header(header_name(field)?),
        _ => CostSource::BodyBytes(field.positive_integer()?),
    };
    if let (CostSource::BodyBytes(_), Some(default)) = (&source, term.get("default")) {
        return default.fail_name("every request has a size, so `body_bytes` needs no `default`");
    }
    Some(CostTerm { source, default: term.get("default").and_then(units) })
}

pub(super) fn settle_rule(quota: Field) -> Option<SettleRule> {
    let true_cost = quota.get("settle").and_then(true_cost);
    let count = quota.get("count").map(|field| answer_match(field, Condition::ANY_STATUS, &[]));
    (true_cost.is_some() || count.is_some()).then_some(SettleRule { true_cost, count })
}

fn true_cost(table: Field) -> Option<TrueCost> {
    if !table.is_table() {
        return table.expected("a table such as `{ json = \"/usage/total_tokens\" }` or `{ header = \"X-Cost\" }`");
    }
    table.deny_unknown_fields(&["json", "header"]);
    match (table.get("json"), table.get("header")) {
        (Some(json), None) => {
            let pointers = pointers(json);
            if pointers.iter().enumerate().any(|(index, pointer)| pointers[..index].contains(pointer)) {
                return json.fail("a pointer is listed twice, and would be counted twice");
            }
            Some(TrueCost::Json(pointers))
        }
        (None, Some(header)) => header_name(header).map(TrueCost::Header),
        _ => table.fail("`settle` has either `json = [\"/usage/total_tokens\"]` or `header = \"X-Cost\"`"),
    }
}

/// Reads a match that applies only to error statuses, unless its `status` says otherwise. `further` lists the extra
/// fields that are allowed.
pub(super) fn error_match(field: Field, further: &[&str]) -> AnswerMatch {
    let answer_match = answer_match(field, Condition::ERRORS, further);
    let takes_every_success = |condition: &Condition| {
        let has_test = condition.header.is_some() || !condition.pointers.is_empty();
        !has_test && condition.statuses.iter().any(|statuses| statuses.contains(&200))
    };
    if answer_match.0.iter().any(takes_every_success) {
        field.fail::<()>(
            "this would match every answer with status 200; add the `json` or `header` that marks the error",
        );
    }
    answer_match
}

fn answer_match(field: Field, usual_statuses: RangeInclusive<u16>, further: &[&str]) -> AnswerMatch {
    let known = [&MATCH_FIELDS[..], further].concat();
    let mut conditions = Vec::new();
    for table in field.non_empty_items("match, such as `{ status = [401, 403] }`") {
        if table.is_table() {
            conditions.push(condition(table.deny_unknown_fields(&known), &usual_statuses));
        } else {
            table.expected::<()>("a match, such as `{ status = [401, 403] }`");
        }
    }
    AnswerMatch(conditions)
}

fn condition(table: Field, usual_statuses: &RangeInclusive<u16>) -> Condition {
    let has_text = table.get("header").or(table.get("json")).is_some();
    match table.get("values").or(table.get("contains")) {
        Some(test) if !has_text => {
            test.fail_name::<()>(format!("`{}` needs `json = \"/error/code\"` or a `header` to look at", test.name()));
        }
        None if !has_text && table.get("status").is_none() => {
            table.fail::<()>("a match needs `status`, `header` or `json`");
        }
        _ => {}
    }
    let statuses = table.get("status").map(|list| list.non_empty_items("status").filter_map(status).collect());
    let values = table.get("values").map(|list| list.non_empty_items("value").filter_map(Field::scalar).collect());
    Condition {
        statuses: statuses.unwrap_or_else(|| vec![usual_statuses.clone()]),
        header: table.get("header").and_then(header_name),
        pointers: table.get("json").map(pointers).unwrap_or_default(),
        values: values.unwrap_or_default(),
        contains: table.get("contains").and_then(Field::text).map(Into::into),
        pause: table.get("pause").and_then(Field::duration).unwrap_or_default(),
    }
}

fn status(field: Field) -> Option<RangeInclusive<u16>> {
    let text = field.text_or_integer()?.trim().to_ascii_lowercase();
    let statuses = match text.strip_suffix("xx") {
        Some(class) => class.parse::<u8>().ok().map(|class| 100 * u16::from(class)).map(|first| first..=first + 99),
        None => text.parse().ok().map(|status| status..=status),
    };
    let statuses = statuses.filter(|statuses| (100..600).contains(statuses.start()));
    statuses.or_else(|| field.expected("a status from 100 to 599, or a class such as \"5xx\""))
}
