//! A charge is a reservation: it is taken before the request goes, and is then kept, changed to the true cost, or given back.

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

/// What a policy made of one request, whether it was admitted or not.
pub struct Evaluation<'p> {
    /// Its route, keys and costs.
    pub request: Classified<'p>,
    /// Who sent it.
    pub account: Account,
    /// Its claim on the route's `enforce` quotas.
    pub claim: Claim<'p>,
    /// The counters' answer to that claim.
    pub decision: Decision<'p>,
}

impl<'p> Evaluation<'p> {
    /// The 429 or the 413 for a request that is [over quota](crate::Denial::OverQuota).
    pub fn problem(&self) -> Problem<'p> {
        self.decision.problem().expect("only a refused request is asked for its problem")
    }

    /// Whether the counters knew its key from an earlier request.
    pub fn is_repeat(&self) -> bool {
        let was_used = |limit_status: LimitStatus| {
            let part = self.claim.parts.iter().find(|part| part.limit_set.id == limit_status.limit_set.id);
            limit_status.remaining.saturating_add(part.map_or(0, |part| part.cost)) < limit_status.limit().burst()
        };
        self.decision.refused || self.decision.limit_status.is_some_and(was_used)
    }

    /// Adds the rate-limit headers to a response's.
    pub fn write_headers(&self, engine: &Engine, headers: &mut HeaderMap) {
        let quotas: SmallVec<[_; 4]> = self.claim.parts.iter().map(|part| &**part.limit_set).collect();
        let dialect = self.request.policy.responses.headers;
        headers::write(headers, dialect, &quotas, &self.decision, || engine.now().wall);
    }

    /// Learns from the upstream's answer whether the credential is good, and which plan applies.
    pub fn learn_from<B>(&self, engine: &Engine, answer: &mut Response<B>) {
        engine.take_plan(&self.request, &self.account.name, answer.headers_mut());
        if answer.status() == StatusCode::UNAUTHORIZED {
            engine.revoke(&self.account.name);
        // A route that needs no credential may well accept a bad one.
        } else if answer.status().is_success() && self.request.route.auth {
            engine.vouch(&self.account, &self.claim);
        }
    }
}

/// The charge of an admitted request.
///
/// If it is dropped before [`depart`](Self::depart), it is given back. If it is dropped after that, the outcome is unknown
/// and the charge stands.
#[must_use]
pub struct Reservation<'p> {
    engine: &'p Engine,
    /// What the policy made of the request.
    pub evaluation: Evaluation<'p>,
    permit: Option<Permit>,
    /// `None` once the charge has been settled or given back.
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

    /// Says that the request is about to be written or stored, and so may have an effect from now on.
    pub fn depart(&self) {
        self.has_departed.store(true, Relaxed);
    }

    /// Takes [`depart`](Self::depart) back, because it has turned out that nothing was written or stored.
    pub fn return_unsent(&self) {
        self.has_departed.store(false, Relaxed);
    }

    /// Settles the charge by the upstream's answer. The request stays in flight until the last byte of that.
    pub fn settle<B: http_body::Body>(&mut self, answer: &mut Response<Body<B>>) {
        self.depart();
        self.evaluation.learn_from(self.engine, answer);
        if self.evaluation.claim.has_settle_rules()
            && let Some(charge) = self.open_charge()
        {
            let Evaluation { claim, decision, .. } = &mut self.evaluation;
            let show = |part: usize, units| decision.amend(&claim.parts[part], units);
            let meter = Meter::new(charge, claim, AnswerHead::of(answer), show);
            answer.body_mut().observe(meter);
        }
        self.close(answer);
    }

    /// Ends it with a response of paceline's own. The charge is given back, unless the request has departed.
    pub fn close<B: http_body::Body>(&mut self, response: &mut Response<Body<B>>) {
        self.refund_unless_departed();
        if let Some(permit) = self.permit.take() {
            response.body_mut().observe(permit);
        }
    }

    /// Adds the rate-limit headers to a response's.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        self.evaluation.write_headers(self.engine, headers);
    }

    fn open_charge(&mut self) -> Option<OpenCharge> {
        Some(OpenCharge::new(&self.engine.counters, &self.evaluation.claim, self.receipt.take()?))
    }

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
