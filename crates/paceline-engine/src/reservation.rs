//! This module treats a charge as a reservation, because a request's true cost may be known only from its response.
//!
//! The units are taken before the request is sent, and are later kept, corrected to the true cost, or refunded. A
//! [`Reservation`] is a drop guard: a request that was never sent is refunded on every path, including cancellation.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, Response, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, Classified};
use paceline_core::decision::{Decision, LimitStatus};
use paceline_core::headers;
use paceline_core::problem::Problem;
use smallvec::SmallVec;

use crate::meter::Meter;
use crate::store::{OpenCharge, Permit, Receipt};
use crate::{Body, Engine};

/// The result of evaluating one request under a policy, whether the request was admitted or not.
pub struct Evaluation<'p> {
    /// The request's route, keys and costs.
    pub request: Classified<'p>,
    /// The account that sent the request.
    pub account: Account,
    /// The request's claim on the route's `enforce` quotas.
    pub claim: Claim<'p>,
    /// The counters' decision on `claim`.
    pub decision: Decision<'p>,
}

impl<'p> Evaluation<'p> {
    /// The 429 or the 413 for a request that is [over quota](crate::Denial::OverQuota).
    pub fn problem(&self) -> Problem<'p> {
        self.decision.problem().expect("only a refused request is asked for its problem")
    }

    /// Whether the decision shows earlier use of the request's key: the request was refused, or more than its own cost
    /// is missing from the reported limit.
    pub fn is_repeat(&self) -> bool {
        let was_used = |status: LimitStatus| {
            let part = self.claim.parts.iter().find(|part| part.limit_set.id == status.limit_set.id);
            let own_cost = part.map_or(0, |part| part.cost);
            status.remaining.saturating_add(own_cost) < status.limit().burst()
        };
        self.decision.refused || self.decision.limit_status.is_some_and(was_used)
    }

    /// Adds the rate-limit headers to a response's `headers`.
    pub fn write_headers(&self, engine: &Engine, headers: &mut HeaderMap) {
        let quotas: SmallVec<[_; 4]> = self.claim.parts.iter().map(|part| &**part.limit_set).collect();
        let dialect = self.request.policy.responses.headers;
        headers::write(headers, dialect, &quotas, &self.decision, || engine.now().wall);
    }

    /// Learns from the upstream's response whether the credential is valid, and which plan applies.
    pub fn learn_from<B>(&self, engine: &Engine, answer: &mut Response<B>) {
        engine.apply_plan_header(&self.request, &self.account.name, answer.headers_mut());
        if answer.status() == StatusCode::UNAUTHORIZED {
            engine.revoke(&self.account.name);
        } else if answer.status().is_success() && self.request.route.auth {
            // Only a route that requires a credential proves one. Any other route may accept an invalid credential.
            engine.protect_counters(&self.account, &self.claim);
        }
    }
}

/// The charge of an admitted request.
///
/// Dropping the reservation before [`depart`](Self::depart) refunds the charge. Dropping it later keeps the charge,
/// because the request's outcome is unknown.
#[must_use]
pub struct Reservation<'p> {
    engine: &'p Engine,
    /// The result of evaluating the request under the policy.
    pub evaluation: Evaluation<'p>,
    permit: Option<Permit>,
    /// The handle for amending the charge, or `None` once the charge has been settled or refunded.
    receipt: Option<Receipt>,
    has_departed: AtomicBool,
}

impl<'p> Reservation<'p> {
    pub(crate) fn new(
        engine: &'p Engine,
        evaluation: Evaluation<'p>,
        permit: Option<Permit>,
        receipt: Receipt,
    ) -> Self {
        Self { engine, evaluation, permit, receipt: Some(receipt), has_departed: false.into() }
    }

    /// Records that the request is about to be written or stored, and so may have an effect from now on.
    pub fn depart(&self) {
        self.has_departed.store(true, Relaxed);
    }

    /// Undoes [`depart`](Self::depart), for a request of which nothing was written or stored after all.
    pub fn return_unsent(&self) {
        self.has_departed.store(false, Relaxed);
    }

    /// Settles the charge by the upstream's response. The request stays in flight until the response's last byte.
    pub fn settle<B: http_body::Body>(&mut self, answer: &mut Response<Body<B>>) {
        self.depart();
        self.evaluation.learn_from(self.engine, answer);
        if self.evaluation.claim.has_settle_rules()
            && let Some(charge) = self.open_charge()
        {
            let Evaluation { claim, decision, .. } = &mut self.evaluation;
            let update_decision = |part: usize, units| decision.amend(&claim.parts[part], units);
            let meter = Meter::new(charge, claim, AnswerHead::of(answer), update_decision);
            answer.body_mut().observe(meter);
        }
        self.close(answer);
    }

    /// Ends the reservation with a response that paceline generated. The charge is refunded unless the request has
    /// departed, and a request that is not refunded stays in flight until the response's last byte.
    pub fn close<B: http_body::Body>(&mut self, response: &mut Response<Body<B>>) {
        self.refund_unless_departed();
        if let Some(permit) = self.permit.take() {
            response.body_mut().observe(permit);
        }
    }

    /// Adds the rate-limit headers to a response's `headers`.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        self.evaluation.write_headers(self.engine, headers);
    }

    /// Turns the receipt into a charge that can be amended. Only the first call returns a charge.
    fn open_charge(&mut self) -> Option<OpenCharge> {
        Some(OpenCharge::new(&self.engine.counters, &self.evaluation.claim, self.receipt.take()?))
    }

    /// Refunds a request that was never sent, and updates the decision so that the rate-limit headers show the refund.
    fn refund_unless_departed(&mut self) {
        if *self.has_departed.get_mut() || self.evaluation.claim.parts.is_empty() {
            return;
        }
        let Some(mut charge) = self.open_charge() else { return };
        charge.refund();
        self.permit = None;
        for part in &self.evaluation.claim.parts {
            self.evaluation.decision.amend(part, 0);
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.refund_unless_departed();
    }
}
