//! One client, two nodes and what can happen to them. The first node holds the offer's key.
//!
//! The offer and its withdrawal stay in the network for ever, so either can reach either node at any
//! time and any number of times. Each of the client's two connections hears one verdict at most, so
//! a verdict is either lost or kept for it, to arrive at any later point.

use std::time::Duration;

use firstflight_session::delivery::{Fate, Horizon, Node, NodeId, Refusal, SentOffer, Verdict};

use crate::ledgers::{Call, Ledgers, Name, seconds};

/// When the offer leaves. The nodes have run for longer than their ledgers remember.
const SENT: u8 = 70;
/// Either wait is within the retention, and the two together are just past it.
const WAITS: [u8; 2] = [5, 56];
const MAX_WAITS: u8 = 2;
const MAX_RESTARTS: u8 = 2;

/// A rule that a test can take away, by misusing the real code or by changing what it says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    SpendOnClaim,
    SpendOnDecline,
    KeepAccepted,
    EnterBeforeOpening,
    NoEarlyEviction,
    FullLedgerDeclines,
    HorizonFromStart,
    HorizonWithinRetention,
    UnlimitedOnlyIfUnspent,
    KeyBeforeRecord,
    OneProcess,
    SeenIsFinal,
    SameNodeId,
    SameSigningKey,
    HeedHorizon,
    DriftMargin,
    CountSleep,
    OneResend,
    SilenceIsUnknown,
}

/// The client's two connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Line {
    Offer,
    Withdrawal,
}

/// `heard` says whether the verdict is the one that its connection will get.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event {
    /// A copy of the offer reaches a node, which claims it if it can.
    Claim {
        node: usize,
        heard: bool,
    },
    /// A withdrawal reaches a node, or the offer reaches one that is overloaded.
    Decline {
        node: usize,
        line: Line,
        heard: bool,
    },
    Accept {
        heard: bool,
    },
    /// The claimed offer did not open, or its time is wrong.
    Release {
        heard: bool,
    },
    /// The client gets a verdict. If it may resend, it does, or else reports `NotDelivered`.
    Hear {
        line: Line,
        resend: bool,
    },
    /// The client times out, or gets a close that anyone could have sent.
    GiveUp,
    Wait(u8),
    Evict,
    Crowd,
    /// The key is erased, or others' punctures have emptied the offer's slots.
    Retire,
    KeyGoesLive,
    Restart {
        node: usize,
        keeps_id: bool,
    },
}

impl Event {
    pub(crate) fn all() -> Vec<Self> {
        use Event::*;
        let mut all = vec![GiveUp, Evict, Crowd, Retire, KeyGoesLive];
        all.extend(WAITS.map(Wait));
        for yes in [false, true] {
            let (heard, resend, keeps_id) = (yes, yes, yes);
            all.extend([Accept { heard }, Release { heard }]);
            for node in 0..2 {
                all.extend([Claim { node, heard }, Restart { node, keeps_id }]);
            }
            for line in [Line::Offer, Line::Withdrawal] {
                all.push(Hear { line, resend });
                all.extend((0..2).map(|node| Decline { node, line, heard }));
            }
        }
        all
    }
}

/// What the client has done or told its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Outcome {
    Waiting,
    Accepted,
    Resent,
    NotDelivered,
    Unknown,
}

/// A node's id and its signing key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Who(u8, u8);

const HOME: Who = Who(0, 0);
/// Another node that signs with the same key.
const SIBLING: Who = Who(1, 0);
/// A node with a key of its own that gives the first node's id.
const NAMESAKE: Who = Who(0, 1);

impl From<Who> for Node {
    fn from(Who(id, key): Who) -> Self {
        Self {
            id: NodeId([id; 16]),
            signing_key: [key; 32],
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    NotYet,
    Usable,
    Gone,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Process {
    who: Who,
    ledger: Name,
    key: Key,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Mail {
    Expected,
    OnItsWay(Verdict, Who),
    Read,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct World {
    pub(crate) deliveries: u8,
    pub(crate) outcome: Outcome,
    now: u8,
    waits: u8,
    restarts: u8,
    nodes: [Process; 2],
    /// The copies that the first node has claimed, and has yet to accept or release.
    opening: u8,
    mail: [Mail; 2],
}

impl World {
    pub(crate) fn beginnings(broken: Option<Rule>, ledgers: &mut Ledgers) -> [Self; 2] {
        let ledger = ledgers.empty(0);
        let process = |who, key| Process { who, ledger, key };
        let key = match broken {
            Some(Rule::KeyBeforeRecord) => Key::NotYet,
            _ => Key::Usable,
        };
        let others = match broken {
            Some(Rule::OneProcess) => [HOME; 2],
            _ => [SIBLING, NAMESAKE],
        };
        others.map(|other| Self {
            deliveries: 0,
            outcome: Outcome::Waiting,
            now: SENT,
            waits: 0,
            restarts: 0,
            nodes: [process(HOME, key), process(other, Key::Gone)],
            opening: 0,
            mail: [Mail::Expected; 2],
        })
    }

    /// `None` if `event` cannot happen now.
    pub(crate) fn after(
        mut self,
        event: Event,
        broken: Option<Rule>,
        ledgers: &mut Ledgers,
    ) -> Option<Self> {
        let obeys = |rule| broken != Some(rule);
        let now = self.now;
        let mut call_home = |world: &mut Self, call| {
            let answer = ledgers.call(world.nodes[0].ledger, call);
            world.nodes[0].ledger = answer.ledger;
            answer.refusal
        };
        match event {
            Event::Claim { node, heard } => {
                let process = &mut self.nodes[node];
                let usable = process.key == Key::Usable;
                let answer = ledgers.call(process.ledger, Call::Claim { now, usable });
                if obeys(Rule::EnterBeforeOpening) {
                    process.ledger = answer.ledger;
                }
                let was_spent = answer.spent && usable;
                if was_spent && obeys(Rule::SpendOnClaim) {
                    process.key = Key::Gone;
                }
                match answer.refusal {
                    Some(refusal) if !was_spent || obeys(Rule::FullLedgerDeclines) => {
                        self.refuse(node, Line::Offer, refusal, heard, broken)?;
                    }
                    _ => self.opening += 1,
                }
            }
            Event::Decline { node, line, heard } => {
                let process = &mut self.nodes[node];
                let usable = process.key == Key::Usable;
                let answer = ledgers.call(process.ledger, Call::Decline { now, usable });
                process.ledger = answer.ledger;
                if answer.spent && usable && obeys(Rule::SpendOnDecline) {
                    process.key = Key::Gone;
                }
                self.refuse(node, line, answer.refusal?, heard, broken)?;
            }
            Event::Accept { heard } => {
                self.opening = self.opening.checked_sub(1)?;
                self.deliveries += 1;
                if !obeys(Rule::EnterBeforeOpening) {
                    call_home(&mut self, Call::Claim { now, usable: true });
                }
                if !obeys(Rule::KeepAccepted) {
                    call_home(&mut self, Call::Release);
                }
                self.post(0, Line::Offer, Verdict::Accepted, heard)?;
            }
            Event::Release { heard } => {
                self.opening = self.opening.checked_sub(1)?;
                let refusal = call_home(&mut self, Call::Release)?;
                self.refuse(0, Line::Offer, refusal, heard, broken)?;
            }
            Event::Hear { line, resend } => self.hear(line, resend, broken)?,
            Event::GiveUp if self.outcome != Outcome::Waiting => return None,
            Event::GiveUp if obeys(Rule::SilenceIsUnknown) => self.finish(Outcome::Unknown),
            Event::GiveUp => self.finish(Outcome::NotDelivered),
            Event::Wait(_) if self.waits == MAX_WAITS => return None,
            Event::Wait(time) => (self.now, self.waits) = (now + time, self.waits + 1),
            Event::Evict => {
                let now = if obeys(Rule::NoEarlyEviction) {
                    now
                } else {
                    u8::MAX
                };
                call_home(&mut self, Call::Expire { now });
            }
            Event::Crowd => _ = call_home(&mut self, Call::Crowd { now }),
            Event::Retire => self.nodes[0].key = Key::Gone,
            Event::KeyGoesLive if self.nodes[0].key != Key::NotYet => return None,
            Event::KeyGoesLive => self.nodes[0].key = Key::Usable,
            Event::Restart { .. } if self.restarts == MAX_RESTARTS => return None,
            Event::Restart { node, keeps_id } => {
                self.restarts += 1;
                if node == 0 {
                    self.opening = 0;
                }
                let process = &mut self.nodes[node];
                process.key = Key::Gone;
                process.ledger = ledgers.empty(if obeys(Rule::HorizonFromStart) {
                    now
                } else {
                    0
                });
                if !keeps_id {
                    // The client tells only its own node from all others, so one other id will do.
                    process.who.0 = SIBLING.0;
                }
            }
        }
        Some(self)
    }

    fn refuse(
        &mut self,
        node: usize,
        line: Line,
        refusal: Refusal,
        heard: bool,
        broken: Option<Rule>,
    ) -> Option<()> {
        use {Horizon::*, Refusal::Declined};
        let refusal = match (broken, refusal) {
            (Some(Rule::UnlimitedOnlyIfUnspent), Declined(_)) => Declined(Unlimited),
            (Some(Rule::HorizonWithinRetention), Declined(Within(_))) if self.restarts == 0 => {
                Declined(Within(seconds(self.now)))
            }
            _ => refusal,
        };
        self.post(node, line, Verdict::Refused(refusal), heard)
    }

    fn post(&mut self, node: usize, line: Line, verdict: Verdict, heard: bool) -> Option<()> {
        let mail = &mut self.mail[line as usize];
        if heard {
            *mail = (*mail == Mail::Expected)
                .then_some(Mail::OnItsWay(verdict, self.nodes[node].who))?;
        }
        Some(())
    }

    fn hear(&mut self, line: Line, resend: bool, broken: Option<Rule>) -> Option<()> {
        let Mail::OnItsWay(mut verdict, mut from) = self.mail[line as usize] else {
            return None;
        };
        self.mail[line as usize] = Mail::Read;
        // The client's clock runs a tenth slower than the nodes' do.
        let mut elapsed = seconds(self.now - SENT) * 9 / 10;
        let unlimited = Verdict::Refused(Refusal::Declined(Horizon::Unlimited));
        match (broken, verdict) {
            (Some(Rule::SeenIsFinal), Verdict::Refused(Refusal::Seen))
            | (Some(Rule::HeedHorizon), Verdict::Refused(Refusal::Declined(_))) => {
                verdict = unlimited;
            }
            (Some(Rule::SameNodeId), _) => from.0 = HOME.0,
            (Some(Rule::SameSigningKey), _) => from.1 = HOME.1,
            (Some(Rule::DriftMargin), _) => elapsed = elapsed * 8 / 9,
            (Some(Rule::CountSleep), _) => elapsed = elapsed.min(seconds(WAITS[0])),
            _ => {}
        }
        match SentOffer::new(HOME.into(), Duration::ZERO).judge(verdict, &from.into(), elapsed) {
            Fate::Accepted => self.finish(Outcome::Accepted),
            Fate::NotDelivered if resend => {
                self.deliveries += 1;
                if broken != Some(Rule::OneResend) {
                    self.finish(Outcome::Resent);
                }
            }
            Fate::NotDelivered => self.finish(Outcome::NotDelivered),
            // The other connection may still bring a better verdict.
            Fate::Unknown(_) => {}
        }
        Some(())
    }

    /// The client stops listening. Its packets are still about.
    fn finish(&mut self, outcome: Outcome) {
        (self.outcome, self.mail) = (outcome, [Mail::Read; 2]);
    }
}
