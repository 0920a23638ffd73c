//! Places a task that reads tensors on other devices, together with the transfers that it needs.
//!
//! The admission locks of all those devices are held throughout. So the task sees its inputs as they are at
//! one moment, and it gets its memory, its replicas and its transfers all at once or not at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulanes_device::ops::transfer;
use gpulanes_device::{Access, Admission, Committed, Config, Edges, LaneKind, Op, RemoteTask};

use super::spec::{Admitted, Leases};
use super::{AttemptError, Body, Caller, TaskSpec};
use crate::derived::Replica;
use crate::error::check_at_most;
use crate::token::LockedTokens;
use crate::{Scope, Tensor};

/// By the index of the device.
type Admissions<'a> = BTreeMap<usize, Admission<'a>>;

/// An input on another device, and its replica if there is one yet.
type Wanted<'a> = (&'a Tensor, Option<Replica>);

impl<'a> TaskSpec<'a> {
    #[cold]
    pub(super) fn admit_across(
        &self,
        body: Body,
        caller: Caller,
    ) -> Result<Admitted<'a>, AttemptError> {
        // Declared before the locks and so dropped after them: dropping a tensor can run a waker.
        let (mut wanted, mut displaced, mut transfers) =
            (self.remote_inputs(), Vec::new(), Vec::new());
        let stand_ins: Vec<(&Tensor, Tensor)>;

        let (core, here) = (&self.scope.core, self.scope.device().index());
        let mut admissions = self.open_admissions()?;
        let tokens = self.lock_tokens(&body);
        self.check_capacity_and_assumptions(&admissions[&here], &body)?;
        // Only to refuse what was never written. These edges mix several devices.
        self.find_edges(&admissions[&here], &LockedTokens::default())?;
        wanted.iter_mut().for_each(|(source, replica)| *replica = Replica::find(core, source));
        let mut sizes = self.make_way(&wanted, &admissions)?;
        let missing = sizes.len();
        sizes.extend(self.sizes(&body));
        // A transfer follows none of this task's predecessors, so it can inherit none of their blocks.
        let mut leases =
            admission_of(&mut admissions, self.scope).allocate(&sizes, &Edges::default())?;

        core.replicas.note_hits(wanted.len() - missing);
        for (source, replica) in wanted.iter_mut().filter(|(_, replica)| replica.is_none()) {
            let mut lease = leases.remove(0);
            admission_of(&mut admissions, self.scope).count_as_cached(&mut lease);
            let replica = replica.insert(Replica::new(core, lease, source));
            transfers.push(self.transfer(source, replica, &mut admissions, caller));
            displaced.extend(core.replicas.keep(source, replica.clone()));
        }
        let stand_in = |tensor: &'a Tensor| {
            let (_, replica) =
                wanted.iter().find(|(known, _)| Replica::is_shared_by(known, tensor))?;
            Some((tensor, replica.as_ref()?.stand_in(tensor)))
        };
        stand_ins = self.given().filter_map(|given| stand_in(given.tensor)).collect();
        let local = self.with_operands(|tensor| {
            let found = stand_ins.iter().find(|(source, _)| std::ptr::eq(*source, tensor));
            found.map_or(tensor, |(_, stand_in)| stand_in)
        });
        let admission = admission_of(&mut admissions, self.scope);
        let edges = local.find_edges(admission, &tokens).expect("every input has a writer");
        let committed = local.commit(admission, edges, &mut leases, body, caller);
        tokens.note(&committed);
        drop(admissions);
        Ok(local.finish(committed, leases))
    }

    /// Without those that can share a replica with another.
    fn remote_inputs(&self) -> Vec<Wanted<'a>> {
        let mut wanted = Vec::<Wanted<'a>>::new();
        for tensor in self.given().map(|given| given.tensor).filter(|it| !self.scope.has(it)) {
            if !wanted.iter().any(|(known, _)| Replica::is_shared_by(known, tensor)) {
                wanted.push((tensor, None));
            }
        }
        wanted
    }

    fn open_admissions(&self) -> Result<Admissions<'a>, AttemptError> {
        let devices = self.given().map(|given| &given.tensor.0.buffer.core.device);
        let in_order: BTreeMap<_, _> =
            devices.chain([self.scope.device()]).map(|device| (device.index(), device)).collect();
        in_order
            .into_iter()
            .map(|(index, device)| Ok((index, device.current_admission()?)))
            .collect()
    }

    /// Checks that the transfers have room, and returns the sizes of their replicas.
    fn make_way(
        &self,
        wanted: &[Wanted<'a>],
        admissions: &Admissions<'a>,
    ) -> Result<Vec<usize>, AttemptError> {
        let missing = || wanted.iter().filter(|(_, replica)| replica.is_none()).map(|it| it.0);
        let what = "the number of inputs to fetch from other devices";
        check_at_most(self.op, what, missing().count() as u128, Config::MAX_TRANSFERS)?;
        for source in missing() {
            admissions[&source.0.buffer.core.device.index()]
                .check_capacity(self.scope.options.priority, true)?;
        }
        Ok(missing().map(Replica::bytes_for).collect())
    }

    /// Commits the task that reads `source` to the host, and the one that writes `replica` from there.
    fn transfer(
        &self,
        source: &Tensor,
        replica: &Replica,
        admissions: &mut Admissions<'a>,
        caller: Caller,
    ) -> [Committed<'a>; 2] {
        let (source, [send, receive]) = (source.in_memory_order(), transfer::between_devices());
        let mut commit = |op: Arc<dyn Op>, tensor: &Tensor, access, sent: Option<RemoteTask>| {
            let scope = Scope { core: tensor.0.buffer.core.clone(), ..self.scope.clone() };
            let (mut spec, admission) =
                (TaskSpec::new(&scope, self.op), admission_of(admissions, &scope));
            spec.uses("an input", tensor, access);
            let edges = spec.find_edges(admission, &LockedTokens::default());
            let mut edges = edges.expect("the source has a writer");
            sent.iter().for_each(|sent| admission.add_edge(&mut edges, sent, true));
            let body = Body::new(op, LaneKind::Copy, transfer::cost(tensor.0.view.bytes()));
            spec.commit(admission, edges, &mut Leases::new(), body.auxiliary(), caller)
        };
        let sent = commit(send, &source, Access::Read, None);
        let received =
            commit(receive, &replica.stand_in(&source), Access::Overwrite, Some(sent.remote()));
        [sent, received]
    }
}

fn admission_of<'i, 'a>(
    admissions: &'i mut Admissions<'a>,
    scope: &Scope,
) -> &'i mut Admission<'a> {
    admissions.get_mut(&scope.device().index()).expect("it has been opened")
}
