//! Access to one field of a caller's struct, gated by its mask. `abi` says why.

/// `get!(params.field if BIT)` is the field's value, if the mask has that bit.
/// A null struct has no fields.
macro_rules! get {
    ($pointer:ident.$field:ident if $bit:expr) => {
        if has!($pointer, $bit) { Some((*$pointer).$field) } else { None }
    };
}

/// Like `get!`, but returns early with an error that names the missing bit.
macro_rules! require {
    ($pointer:ident.$field:ident if $bit:ident) => {
        get!($pointer.$field if $bit).ok_or_else(|| {
            ucs::error!(InvalidInput, "field_mask must include {}", stringify!($bit))
        })?
    };
}

/// `set!(attr.field if BIT => value)` evaluates and stores the value, if the mask has that bit.
macro_rules! set {
    ($pointer:ident.$field:ident if $bit:expr => $value:expr) => {
        if has!($pointer, $bit) {
            (*$pointer).$field = $value;
        }
    };
}

macro_rules! has {
    ($pointer:ident, $bit:expr) => {
        !$pointer.is_null() && (*$pointer).field_mask & $bit != 0
    };
}
