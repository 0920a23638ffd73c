//! Admits a task that reads tensors on other devices, together with the transfers that it needs.
//!
//! The admission locks of all those devices are held throughout. So the task sees its inputs as they are at
//! one moment, and it gets its memory, its replicas and its transfers all at once or not at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpulanes_device::ops::transfer;
use gpulanes_device::{
    Access, Admission, Admit, Committed, Config, Edges, LaneKind, Op, RemoteTask, Requester,
    WaitReason,
};

use super::spec::Admitted;
use super::{AttemptError, Body, Caller, TaskSpec, Wait};
use crate::derived::Replica;
use crate::error::check_at_most;
use crate::token::LockedTokens;
use crate::{Scope, Tensor};

/// The admission locks that are held, by the index of their device.
type Admissions<'a> = BTreeMap<usize, Admission<'a>>;

/// An input on another device, and its replica if there is one yet.
type RemoteInput<'a> = (&'a Tensor, Option<Replica>);

impl<'a> TaskSpec<'a> {
    #[cold]
    pub(super) fn admit_with_transfers(
        &self,
        body: Body,
        caller: Caller,
    ) -> Result<Admitted<'a>, AttemptError> {
        // These are declared before the locks so that they are dropped after them, because dropping
        // a tensor can run a waker.
        let (mut inputs, mut evicted, mut transfers) =
            (self.remote_inputs(), Vec::new(), Vec::new());
        let substitutes: Vec<(&Tensor, Tensor)>;

        let (core, here) = (&self.scope.core, self.scope.device().index());
        let mut admissions = self.open_admissions()?;
        let tokens = self.lock_tokens(body.flags());
        let requester = caller.requester(self.scope);
        self.check_capacity_and_assumptions(&admissions[&here], body.flags(), requester)?;
        // This call only serves to refuse inputs that were never written. Its edges mix several
        // devices, so they are discarded.
        self.find_edges(&admissions[&here], &LockedTokens::default(), &mut Edges::default())?;
        inputs.iter_mut().for_each(|(source, replica)| *replica = Replica::find(core, source));
        let mut sizes = self.check_transfers(&inputs, &admissions)?;
        let missing = sizes.len();
        sizes.extend(self.sizes(&body));
        // A transfer runs after none of this task's predecessors, so it cannot reuse their blocks.
        let mut leases = admission_of(&mut admissions, self.scope).allocate(&sizes, requester)?;

        core.replicas.note_hits(inputs.len() - missing);
        for (source, replica) in inputs.iter_mut().filter(|(_, replica)| replica.is_none()) {
            let mut lease = leases.remove(0);
            admission_of(&mut admissions, self.scope).count_as_cached(&mut lease);
            let replica = replica.insert(Replica::new(core, lease, source));
            transfers.push(self.transfer(source, replica, &mut admissions, caller));
            evicted.extend(core.replicas.insert(source, replica.clone()));
        }
        let substitute = |tensor: &'a Tensor| {
            let (_, replica) =
                inputs.iter().find(|(known, _)| Replica::is_shared_by(known, tensor))?;
            Some((tensor, replica.as_ref()?.view_for(tensor)))
        };
        substitutes = self.given().filter_map(|given| substitute(given.tensor)).collect();
        let local = self.with_operands(|tensor| {
            let found = substitutes.iter().find(|(source, _)| std::ptr::eq(*source, tensor));
            found.map_or(tensor, |(_, substitute)| substitute)
        });
        let admission = admission_of(&mut admissions, self.scope);
        let mut edges = Edges::default();
        let found = local.find_edges(admission, &tokens, &mut edges);
        assert!(found.is_ok(), "every input has a writer");
        let mut task = local.new_task(self.scope.device(), body, caller);
        let committed = local.commit(admission, &mut task, &mut edges, &mut leases);
        tokens.add_task(&committed);
        drop(admissions);
        Ok(local.finish(committed, &mut leases))
    }

    /// The inputs on other devices. Inputs that can share a replica are listed once.
    fn remote_inputs(&self) -> Vec<RemoteInput<'a>> {
        let mut inputs = Vec::<RemoteInput<'a>>::new();
        for tensor in self.given().map(|given| given.tensor).filter(|it| !self.scope.has(it)) {
            if !inputs.iter().any(|(known, _)| Replica::is_shared_by(known, tensor)) {
                inputs.push((tensor, None));
            }
        }
        inputs
    }

    fn open_admissions(&self) -> Result<Admissions<'a>, AttemptError> {
        let devices = self.given().map(|given| &given.tensor.0.buffer.core.device);
        let in_order: BTreeMap<_, _> =
            devices.chain([self.scope.device()]).map(|device| (device.index(), device)).collect();
        in_order.into_iter().map(|(index, device)| Ok((index, device.admission()?))).collect()
    }

    /// Checks that the queues have room for the transfers, and returns the sizes of their replicas.
    fn check_transfers(
        &self,
        inputs: &[RemoteInput<'a>],
        admissions: &Admissions<'a>,
    ) -> Result<Vec<usize>, AttemptError> {
        let missing = || inputs.iter().filter(|(_, replica)| replica.is_none()).map(|it| it.0);
        let what = "the number of inputs to fetch from other devices";
        check_at_most(self.op, what, missing().count() as u128, Config::MAX_TRANSFERS)?;
        for source in missing() {
            // A submitter has a place only among the waiters of its own device.
            admissions[&source.0.buffer.core.device.index()]
                .check_capacity(Requester::first(self.scope.priority()), true)
                .map_err(|_| AttemptError::Wait(Wait::Change(WaitReason::Queue)))?;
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
            let mut edges = Edges::default();
            let found = spec.find_edges(admission, &LockedTokens::default(), &mut edges);
            assert!(found.is_ok(), "the source has a writer");
            sent.iter().for_each(|sent| admission.add_edge(&mut edges, sent, true));
            let body = Body::new(op, LaneKind::Copy, transfer::cost(tensor.0.view.bytes()));
            let mut task = spec.new_task(admission.device(), body.auxiliary(), caller);
            spec.commit(admission, &mut task, &mut edges, &mut [])
        };
        let sent = commit(send, &source, Access::Read, None);
        let received =
            commit(receive, &replica.view_for(&source), Access::Overwrite, Some(sent.remote()));
        [sent, received]
    }
}

fn admission_of<'i, 'a>(
    admissions: &'i mut Admissions<'a>,
    scope: &Scope,
) -> &'i mut Admission<'a> {
    admissions.get_mut(&scope.device().index()).expect("it has been opened")
}
