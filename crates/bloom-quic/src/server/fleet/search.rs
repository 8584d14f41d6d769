//! Tries every order of events for one offer in a fleet, with the real rules on the store in memory.
//!
//! Copies of the offer reach members, which can be paused at any step or give up on the owner. The owner
//! can be paused, and miss questions. The store can lose everything or only its latest writes, and its
//! clock can jump either way. The client's clock can be wrong or stopped. The request must never be both
//! delivered and resent.

use std::{collections::HashSet, time::Duration};

use firstflight_session::{
    UnixTime,
    delivery::{
        Fate, Horizon, Ledger, Node, NodeId, OfferId, Refusal, SentOffer, Verdict, is_postdated,
    },
    store::{Beginning, Expect, MAX_GAP, MAX_SETBACK, Outcome, Transaction, Write},
};
use firstflight_testkit::StoreState;

use super::rules::{Case, ENTRY_LIFE, LEASE, Lease, MemberId, Recipient, Unopened};
use crate::section::KeyId;

const KEY: KeyId = KeyId([1; 16]);
const LIFETIME: Duration = Duration::from_secs(3600);
const TIME_WINDOW: Duration = Duration::from_secs(60);
const SENT: UnixTime = UnixTime::from_secs(1000);
const COPIES: usize = 2;
/// How often the store's time can change, by a wait or by a jump.
const CHANGES: u8 = 2;
/// The seconds of a wait: within a lease, past one, most of a horizon, and past an entry's life.
const SPANS: [u64; 4] = [4, 8, 40, 100];
/// In each direction, the furthest jump that the store does not notice, and one past an entry's life.
const JUMPS: [Jump; 4] = [
    Jump::Forward(MAX_GAP),
    Jump::Forward(Duration::from_secs(100)),
    Jump::Back(MAX_SETBACK),
    Jump::Back(Duration::from_secs(100)),
];
const NODE: Node = Node {
    id: NodeId([0; 16]),
    signing_key: [0; 32],
};

/// A rule to leave out, which shows that it is needed and that the search can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Without {
    Nothing,
    Entry,
    LongEntry,
    Registration,
    LapseForEver,
    AcceptDeadline,
    NewHorizon,
    BeginningCheck,
    OpenedIsSeen,
    /// An entry outlasts the horizon by a jump that the store does not notice.
    EntryMargin,
    /// A member does not take the store's word for the age of its memory.
    OwnClock,
    /// The store's clock jumps once at most. This is a limit, which the threat model states.
    SingleJump,
}

#[derive(Clone, Copy)]
enum Jump {
    Forward(Duration),
    Back(Duration),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stage {
    Waiting,
    Opened,
    Unopened(Unopened),
    Done,
}

/// A copy of the offer, or a withdrawal, at some member.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Arrival {
    case: Case,
    stage: Stage,
    /// The owner has yet to see the question.
    is_unread: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    /// The store's time of day, which is the fleet's.
    now: UnixTime,
    /// The time that has really passed since the offer was sent.
    elapsed: Duration,
    /// The store's beginning and `steady_since`.
    stretch: (Beginning, UnixTime),
    /// The longest that a member can have seen `stretch` stay the same.
    watched: Duration,
    /// The offer's date.
    date: UnixTime,
    store: StoreState,
    /// A replica that has stopped following the store.
    replica: Option<StoreState>,
    has_failed: bool,
    lease: Lease,
    is_spent: bool,
    /// The value of `elapsed` when the owner opened the offer.
    opened: Option<Duration>,
    arrivals: Vec<Arrival>,
    waits: u8,
    jumps: u8,
    is_set_back: bool,
    is_delivered: bool,
    is_resent: bool,
}

impl World {
    fn new(date: UnixTime) -> Self {
        let (mut store, start) = (StoreState::default(), SENT - Duration::from_secs(80));
        let beginning = store.apply(&Transaction::default(), start).status.beginning;
        let lease = Lease {
            member: MemberId([1; 8]),
            beginning,
            keys: vec![(KEY, true)],
            erased: Vec::new(),
            record: Vec::new(),
            key_lifetime: LIFETIME,
            ticket_lifetime: LIFETIME,
        };
        store.apply(&lease.begin(start), start);
        let mut world = Self {
            now: start,
            elapsed: Duration::ZERO,
            stretch: (beginning, start),
            watched: Duration::ZERO,
            date,
            store,
            replica: None,
            has_failed: false,
            lease,
            is_spent: false,
            opened: None,
            arrivals: Vec::new(),
            waits: 0,
            jumps: 0,
            is_set_back: false,
            is_delivered: false,
            is_resent: false,
        };
        world.wait(80, true, Without::Nothing);
        (world.waits, world.elapsed) = (0, Duration::ZERO);
        world
    }

    fn run(&mut self, mut transaction: Transaction, without: Without) -> Outcome {
        if without == Without::BeginningCheck {
            transaction.beginning = None;
        }
        let outcome = self.store.apply(&transaction, self.now);
        let stretch = (outcome.status.beginning, outcome.status.steady_since);
        if stretch != self.stretch {
            (self.stretch, self.watched) = (stretch, Duration::ZERO);
        }
        outcome
    }

    fn beginning(&mut self) -> Beginning {
        self.run(Transaction::default(), Without::Nothing)
            .status
            .beginning
    }

    /// The owner goes on opening offers after a lapse, as it does until it finds out.
    fn renew(&mut self, without: Without) {
        let renewal = match without {
            Without::LapseForEver => self.lease.begin(self.now),
            _ => self.lease.renew(self.now),
        };
        self.run(renewal, without);
    }

    fn wait(&mut self, seconds: u64, is_renewing: bool, without: Without) {
        let step = Duration::from_secs(4);
        assert!(LEASE > step);
        for _ in 0..seconds / step.as_secs() {
            self.now = self.now + step;
            self.elapsed += step;
            self.watched += step;
            match is_renewing {
                true => self.renew(without),
                false => drop(self.beginning()),
            }
        }
        self.store.expire(self.now);
        self.waits += 1;
    }

    fn jump(&mut self, jump: Jump) {
        self.now = match jump {
            Jump::Forward(by) => self.now + by,
            Jump::Back(by) => self.now - by,
        };
        self.beginning();
        self.store.expire(self.now);
        self.jumps += 1;
        self.is_set_back |= matches!(jump, Jump::Back(_));
    }

    /// What the owner's own ledger says to a question: `Ok` if it opens the offer now.
    fn ask_owner(&mut self, may_open: bool, without: Without) -> Result<(), Refusal> {
        let never = Refusal::Declined(Horizon::Unlimited);
        let is_timely =
            !is_postdated(self.date, self.now) && self.now.since(self.date) <= TIME_WINDOW;
        let since_opened = self.opened.map(|at| self.elapsed - at);
        match (std::mem::replace(&mut self.is_spent, true), since_opened) {
            (false, _) if may_open && is_timely => {
                self.opened = Some(self.elapsed).filter(|_| without != Without::OpenedIsSeen);
                Ok(())
            }
            (_, None) => Err(never),
            (_, Some(age)) if age <= Ledger::RETENTION => Err(Refusal::Seen),
            (_, Some(age)) => Err(Refusal::Declined(Horizon::Within(age))),
        }
    }

    /// The client resends if either would: one whose clock has stood still, or a released one, which
    /// has only its clock. The first is promised nothing once the fleet's time of day has been set back.
    fn tell_client(&mut self, refusal: Refusal) {
        let (sent, verdict) = (
            SentOffer::new(NODE, Duration::ZERO),
            Verdict::Refused(refusal),
        );
        let paused = sent.judge_dated(verdict, &NODE, Duration::ZERO, self.date, self.now);
        let released = sent.judge(verdict, &NODE, self.elapsed);
        self.is_resent |= released == Fate::NotDelivered;
        self.is_resent |= paused == Fate::NotDelivered && !self.is_set_back;
    }

    fn accept(&mut self, case: &Case, without: Without) {
        let mut accept = case.accept(None);
        match (without, &mut accept.writes[..]) {
            (Without::Entry, _) => accept.writes.clear(),
            (Without::EntryMargin, [Write::Set(.., life)]) => *life = Some(Ledger::RETENTION),
            (Without::Registration, _) => accept.reads[1].1 = Expect::Anything,
            (Without::AcceptDeadline, _) => accept.deadline = None,
            _ => {}
        }
        match self.run(accept, without).is_applied {
            true => self.is_delivered = true,
            false => self.tell_client(Refusal::Declined(Horizon::Unlimited)),
        }
    }

    fn decline(&mut self, case: &Case, why: Unopened, without: Without) {
        let mut decline = case.decline(why);
        if let (Without::LongEntry, [Write::Set(.., life)]) = (without, &mut decline.writes[..]) {
            *life = Some(ENTRY_LIFE);
        }
        let mut outcome = self.run(decline, without);
        if without == Without::NewHorizon {
            outcome.status.steady_since = UnixTime::default();
        }
        // A member that has watched for less gives a shorter horizon, on which no more is resent.
        let watched = match without {
            Without::OwnClock => Duration::MAX,
            _ => self.watched,
        };
        if let Some(refusal) = case.refusal(why, &outcome, watched) {
            self.tell_client(refusal);
        }
    }

    fn successors(&self, without: Without) -> Vec<Self> {
        let mut next = Vec::new();
        let mut add = |change: &dyn Fn(&mut Self)| {
            next.push(self.clone());
            next.last_mut().into_iter().for_each(change);
        };
        for is_stale in [false, true]
            .into_iter()
            .filter(|_| self.arrivals.len() < COPIES)
        {
            add(&|it| {
                let case = Case {
                    offer: OfferId::of(&[b"offer"]),
                    recipient: Recipient::Key(KEY),
                    beginning: if is_stale {
                        it.lease.beginning
                    } else {
                        it.beginning()
                    },
                    began: it.now,
                };
                it.arrivals.push(Arrival {
                    case,
                    stage: Stage::Waiting,
                    is_unread: true,
                });
            });
        }
        for (index, arrival) in self.arrivals.iter().enumerate() {
            for may_open in [false, true].into_iter().filter(|_| arrival.is_unread) {
                add(&|it| {
                    let answer = it.ask_owner(may_open, without);
                    it.arrivals[index].is_unread = false;
                    it.arrivals[index].stage = match (arrival.stage, answer) {
                        (Stage::Waiting, Ok(())) => Stage::Opened,
                        (Stage::Waiting, Err(Refusal::Seen)) => Stage::Unopened(Unopened::Spent),
                        (Stage::Waiting, Err(refusal)) => {
                            it.tell_client(refusal);
                            Stage::Done
                        }
                        (stage, _) => stage,
                    };
                });
            }
            let reasons = match arrival.stage {
                Stage::Waiting => vec![Unopened::OwnerSilent(LIFETIME), Unopened::OwnerGone],
                Stage::Unopened(why) => vec![why],
                Stage::Opened | Stage::Done => Vec::new(),
            };
            for why in reasons {
                add(&|it| {
                    it.decline(&arrival.case, why, without);
                    it.arrivals[index].stage = Stage::Done;
                });
            }
            if arrival.stage == Stage::Opened {
                add(&|it| {
                    it.accept(&arrival.case, without);
                    it.arrivals[index].stage = Stage::Done;
                });
            }
        }
        for seconds in SPANS
            .into_iter()
            .filter(|_| self.waits + self.jumps < CHANGES)
        {
            add(&|it| it.wait(seconds, true, without));
            add(&|it| it.wait(seconds, false, without));
        }
        let most_jumps = if without == Without::SingleJump { 2 } else { 1 };
        let may_jump = self.jumps < most_jumps && self.waits + self.jumps < CHANGES;
        for jump in JUMPS.into_iter().filter(|_| may_jump) {
            add(&|it| it.jump(jump));
        }
        if without == Without::LapseForEver {
            add(&|it| it.renew(without));
        }
        if !self.has_failed {
            add(&|it| it.fail(false));
            match self.replica {
                Some(_) => add(&|it| it.fail(true)),
                None => add(&|it| it.replica = Some(it.store.clone())),
            }
        }
        next
    }

    /// Whether nothing can follow that matters: every copy has had its verdict, or the owner will not
    /// open the offer and no member is about to deliver it.
    fn is_settled(&self) -> bool {
        let count = |stage| self.arrivals.iter().filter(|it| it.stage == stage).count();
        count(Stage::Done) == COPIES
            || (self.is_spent && !self.is_delivered && count(Stage::Opened) == 0)
    }

    fn fail(&mut self, has_replica: bool) {
        let replica = self.replica.take().filter(|_| has_replica);
        self.store.go_back_to(&replica.unwrap_or_default());
        self.beginning();
        self.has_failed = true;
    }
}

/// The outcomes that can be reached, as whether the request was delivered and whether it was resent. It
/// stops once it has found both together.
fn outcomes(without: Without) -> HashSet<(bool, bool)> {
    let dates = [0, 1, 100].map(|ahead| SENT + Duration::from_secs(ahead));
    let mut waiting = Vec::from(dates.map(World::new));
    let (mut seen, mut outcomes) = (HashSet::new(), HashSet::new());
    while let Some(world) = waiting.pop() {
        for next in world.successors(without) {
            outcomes.insert((next.is_delivered, next.is_resent));
            if !next.is_settled() && seen.insert(next.clone()) {
                waiting.push(next);
            }
        }
        if outcomes.contains(&(true, true)) {
            break;
        }
    }
    outcomes
}

#[test]
fn no_order_of_events_delivers_twice() {
    let possible = [(false, false), (true, false), (false, true)];
    assert_eq!(outcomes(Without::Nothing), HashSet::from(possible));
}

#[test]
fn each_rule_is_needed() {
    let rules = [
        Without::Entry,
        Without::LongEntry,
        Without::Registration,
        Without::LapseForEver,
        Without::AcceptDeadline,
        Without::NewHorizon,
        Without::BeginningCheck,
        Without::OpenedIsSeen,
        Without::EntryMargin,
        Without::OwnClock,
        Without::SingleJump,
    ];
    let spare = rules
        .into_iter()
        .filter(|rule| !outcomes(*rule).contains(&(true, true)));
    assert_eq!(Vec::from_iter(spare), []);
}
