//! Ways round two faults in MPICH 5.
//!
//! For `MPI_ANY_SOURCE` it posts one receive here and one to its own shared memory, and links the
//! two only after our call has returned. If the message is there already and the callback runs
//! inside the call, the other receive never ends. So that callback waits for the next progress.
//!
//! And its `MPI_Cancel` takes it that ours has succeeded. So the async thread must match no such
//! receive, or the message would be lost.

use crate::{abi::*, operation::Params};
use ucp::raw::{Started, Worker};

/// MPICH's tags have the communicator in their top bits, and the source below that.
const COMMUNICATOR: ucp_tag_t = 0xffff << 48;
const PART_OF_SOURCE: ucp_tag_t = 1 << 40;

/// Whether such a receive has this mask.
#[inline(always)]
pub fn is_mask(mask: ucp_tag_t) -> bool {
    mask & (COMMUNICATOR | PART_OF_SOURCE) == COMMUNICATOR
}

/// Puts off the completion of such a receive, if it has ended inside its call.
#[inline(always)]
pub fn put_off(worker: &Worker, mask: ucp_tag_t, params: Params, started: Started) -> Started {
    match started {
        Started::Finished(request, outcome)
            if is_mask(mask) && params.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) =>
        {
            worker.complete_later(request, outcome)
        }
        other => other,
    }
}
