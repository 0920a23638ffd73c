//! Support for the behaviour tests: a fixture for each device, gates that block tasks, and the
//! simulated device.

pub mod batches;
mod child_process;
mod cudnn_leak;
mod fixture;
mod fork;
mod gate;
mod issue_log;
#[cfg(doctest)]
mod manual;
pub mod onnx;
pub mod sim;
pub mod values;

pub use child_process::{REACHED_THE_END, in_child_process, in_child_process_with};
pub use cudnn_leak::cudnn_leak_per_handle;
pub use fixture::{Fixture, Kind, skip, wait_until};
pub use fork::check_forked_child;
pub use gate::Gate;
pub use issue_log::IssueLog;

/// Defines a module with a test for each device, from a function that takes a [`Fixture`].
#[macro_export]
macro_rules! on_every_device {
    ($($scenario:ident),* $(,)?) => {$(
        mod $scenario {
            #[test]
            fn simulated() {
                $crate::Fixture::run($crate::Kind::Simulated, super::$scenario);
            }

            #[test]
            fn cpu() {
                $crate::Fixture::run($crate::Kind::Cpu, super::$scenario);
            }

            #[test]
            fn cuda() {
                $crate::Fixture::run($crate::Kind::Cuda, super::$scenario);
            }
        }
    )*};
}
