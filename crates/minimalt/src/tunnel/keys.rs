//! Moves a tunnel from one epoch to the next.
//!
//! Each side holds the epoch before the newest only until the newest is known to work, and then
//! erases it. A client that moves before that makes another successor of the old epoch, under the
//! next of its announced ids, so no id or share is ever seen at two addresses.

use std::mem;

use firstflight_session::{
    Env,
    x25519::{LowOrder, PublicKey},
};

use super::{
    epoch::{Epoch, FirstPacket},
    packet::{Header, Tid},
};
use crate::{exchange::KeyPair, transport::Body};

/// Every id under which a tunnel expects packets.
pub(crate) type Tids = [Option<Tid>; 10];

#[derive(Debug)]
pub(crate) struct Keys {
    pub(crate) newest: Box<Epoch>,
    old: Option<Box<Epoch>>,
    /// How many of the old epoch's next ids have been used.
    used: u8,
}

/// An authentic packet.
#[derive(Debug)]
pub(crate) struct Opened<'a> {
    pub(crate) body: Body<'a>,
    /// Whether it shows that both sides have an epoch that mixed in the server's share.
    pub(crate) share_spent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RekeyError {
    OutOfIds,
    WeakShare,
}

impl Keys {
    pub(super) fn new(newest: Box<Epoch>) -> Self {
        Self {
            newest,
            old: None,
            used: 0,
        }
    }

    pub(super) fn tids(&self, with_next: bool) -> Tids {
        let mut tids = [None; 10];
        for (slots, epoch) in tids.chunks_mut(5).zip(self.epochs()) {
            slots[0] = Some(epoch.tid());
            if with_next {
                slots[1..].copy_from_slice(&epoch.next_tids().map(Some));
            }
        }
        tids
    }

    pub(crate) fn epochs(&self) -> impl Iterator<Item = &Epoch> {
        [&*self.newest].into_iter().chain(self.old.as_deref())
    }

    /// Whether `tid` is that of an epoch, and not merely announced.
    pub(super) fn uses(&self, tid: Tid) -> bool {
        self.epochs().any(|epoch| epoch.tid() == tid)
    }

    /// Opens a packet of an epoch that this side has.
    pub(super) fn open<'a>(&mut self, header: &Header, packet: &'a mut [u8]) -> Option<Opened<'a>> {
        let mut share_spent = false;
        if header.tid != self.newest.tid() {
            let old = self
                .old
                .as_mut()
                .filter(|old| old.tid() == header.tid && !old.is_opening())?;
            let body = old.open(header, packet)?;
            return Some(Opened { body, share_spent });
        }
        let body = self.newest.open(header, packet)?;
        if !(header.is_from_client() && header.share.is_some()) {
            share_spent = self.newest.settle();
            self.old = None;
        }
        Some(Opened { body, share_spent })
    }

    /// On a client: starts a new epoch, which mixes in `server_share` if there is one.
    pub(super) fn rekey(
        &mut self,
        server_share: Option<&PublicKey>,
        env: &Env,
    ) -> Result<(), RekeyError> {
        let (base, index) = match &self.old {
            Some(old) => (old, self.used),
            None => (&self.newest, 0),
        };
        let tid = *base
            .next_tids()
            .get(usize::from(index))
            .ok_or(RekeyError::OutOfIds)?;
        let pair = KeyPair::generate(&*env.random);
        let shared = server_share.map(|share| pair.agree(share)).transpose();
        let shared = shared.map_err(|LowOrder| RekeyError::WeakShare)?;
        let epoch = Epoch::initiate(
            base.cipher(),
            tid,
            pair.share(),
            base.seed(tid, &pair.share()),
            shared,
            env,
        );
        let replaced = mem::replace(&mut self.newest, epoch);
        self.old.get_or_insert(replaced);
        self.used = index + 1;
        Ok(())
    }

    /// On a server: opens a first packet under an announced id, and moves to its epoch.
    pub(super) fn follow<'a>(
        &mut self,
        header: &Header,
        packet: &'a mut [u8],
        share: Option<&KeyPair>,
        env: &Env,
    ) -> Option<Opened<'a>> {
        let position = |epoch: &Epoch| epoch.next_tids().iter().position(|tid| *tid == header.tid);
        let (base, index, advances) = match (position(&self.newest), &self.old) {
            (Some(index), _) => (&self.newest, index, true),
            (None, old) => {
                let old = old.as_ref()?;
                (
                    old,
                    position(old).filter(|index| *index >= self.used.into())?,
                    false,
                )
            }
        };
        let client = header.share?;
        let seed = base.seed(header.tid, &client);
        let first = FirstPacket::open(base.cipher(), &seed, header, packet)?;
        let shared = match first.is_mixed() {
            true => Some(share?.agree(&client).ok()?),
            false => None,
        };
        let (epoch, body) = first.accept(seed, shared, env.random_bytes());
        let mut replaced = mem::replace(&mut self.newest, epoch);
        self.used = index as u8 + 1;
        let share_spent = advances && replaced.settle();
        if advances {
            self.old = Some(replaced);
        }
        Some(Opened { body, share_spent })
    }
}
