//! The way from a handler's own call of progress to the messages that the outer call still holds.

use crate::engine::Passing;
use std::cell::Cell;
use std::ptr::NonNull;

#[derive(Default)]
pub struct Outer(Cell<Option<NonNull<Passing>>>);

// SAFETY: only progress on a worker that is not shared uses it. Those calls nest, or do not overlap.
unsafe impl Sync for Outer {}
// SAFETY: as above.
unsafe impl Send for Outer {}

impl Outer {
    /// Lets [`visit`](Self::visit) reach `passing` while `deliver` runs.
    #[inline(always)]
    pub fn lend<T>(&self, passing: &Passing, deliver: impl FnOnce() -> T) -> T {
        struct Loan<'a>(&'a Outer);
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                self.0.0.set(None);
            }
        }
        self.0.set(Some(passing.into()));
        let _loan = Loan(self);
        deliver()
    }

    pub fn visit(&self, visitor: impl FnOnce(&Passing)) {
        if let Some(passing) = self.0.take() {
            // SAFETY: the call that has lent it is still running, further up this stack.
            visitor(unsafe { passing.as_ref() });
        }
    }
}
