//! Gets each weight into memory that kernels can read, just in time, within a plan.

mod budget;
mod catalog;
mod cost;
mod eviction;
mod executor;
mod expert_cache;
mod experts;
mod helper;
mod io;
mod machine;
mod partition;
mod plan;
mod pool;
mod remote;
mod resident;
mod routes;
mod routing;
mod spine;
mod spine_form;
mod streamer;
#[cfg(test)]
mod tests;
mod workspace;

pub use budget::{Budget, Help, OnlyRequest, Workload};
pub use catalog::{Catalog, ExpertSet, Loader, Matrix, MatrixEntry, Owner, Role, RowBlock, TILE_BYTES, Vector};
pub use cost::{USUAL_ACCEPTANCE, conditional, share_hit, share_wanted};
pub use executor::{Executor, SpanEnd};
pub use helper::{MOST_HELPED_TOKENS, ROUND_TRIP};
pub use io::IoCounters;
pub use machine::{Machine, Member};
pub use partition::{Means, Partition, Share};
pub use plan::{Plan, RequestMemory, WIDE_BATCH};
pub use routes::{Routes, not_finite};
pub use routing::{GROUP_TOKENS_EACH, LEAST_GROUP_TOKENS, run_experts};
pub use spine_form::SpineForm;
#[cfg(test)]
pub use streamer::room_for;
pub use workspace::{Footprint, Workspace};
