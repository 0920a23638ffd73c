//! The addresses of one execution of a plan, which cuDNN calls a variant pack.

use std::num::NonZeroUsize;

use lru::LruCache;

use super::backend::{Address, Kind, Name, Plan};
use super::{Api, Descriptor, Handle, cudnn};
use crate::cuda::PlanId;
use crate::error::DeviceError;

/// The unique ids of a graph's non-virtual tensors, in the order in which their addresses are
/// given.
pub(crate) const IDS: [i64; 5] = [1, 2, 3, 4, 5];
/// This is enough for all the outputs that a full queue of the default length cycles through.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// Binds each tensor and the workspace to an address.
///
/// Use a binding with only one plan. cuDNN leaves that plan's alpha and beta in it, and a later forward
/// convolution would use them as its own, even if one plan has `f32` scalars and the other `f64`.
pub(crate) struct Bindings(Descriptor);

impl Bindings {
    pub(crate) fn new(
        api: &'static Api,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<Self, DeviceError> {
        let addresses: smallvec::SmallVec<[_; IDS.len()]> =
            addresses.iter().copied().map(Address).collect();
        Descriptor::backend(api, Kind::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set(Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &IDS[..addresses.len()])?
            .set(Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .set(Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[Address(workspace)])?
            .finalize()
            .map(Self)
    }
}

impl Plan {
    /// # Safety
    /// The addresses hold tensors as the graph describes them and a large enough workspace, all of
    /// which the work may use until it has finished. The plan lives until then.
    pub(crate) unsafe fn execute(
        &self,
        handle: &Handle,
        bindings: &Bindings,
    ) -> Result<(), DeviceError> {
        assert_eq!(
            self.owner.0,
            handle.raw.addr(),
            "a plan may run only on the handle that built it"
        );
        // SAFETY: the caller meets this function's contract.
        unsafe {
            cudnn!(handle.api, cudnnBackendExecute(handle.raw, self.plan.raw, bindings.0.raw))
        }
    }
}

/// A lane's recently used bindings. Making one takes a tenth as long as a small convolution, and the pool
/// hands the same addresses out again and again.
pub(crate) struct BindingsCache(LruCache<(PlanId, [usize; IDS.len() + 1]), Bindings>);

impl BindingsCache {
    pub(crate) fn new() -> Self {
        Self(LruCache::sparse(CAPACITY))
    }

    /// Returns the bindings for these addresses, of which only the workspace's may be zero.
    pub(crate) fn get(
        &mut self,
        api: &'static Api,
        plan: PlanId,
        addresses: &[usize],
        workspace: usize,
    ) -> Result<&Bindings, DeviceError> {
        let mut key = [0; IDS.len() + 1];
        key[0] = workspace;
        key[1..=addresses.len()].copy_from_slice(addresses);
        self.0.try_get_or_insert((plan, key), || Bindings::new(api, addresses, workspace))
    }
}
