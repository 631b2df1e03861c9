//! Macros that every layer may use.

/// Implements `Debug` to show a type's name and the given fields. Unlike a derive, it asks nothing of the
/// type's parameters, and keeps its other fields private.
macro_rules! debug_as {
    ($([$($generics:tt)*])? $name:ident $(<$($parameter:tt),*>)? $(, |$it:ident| $($field:ident = $value:expr),+)?) => {
        impl<$($($generics)*)?> std::fmt::Debug for $name $(<$($parameter),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $(let $it = self;)?
                f.debug_struct(stringify!($name))$($(.field(stringify!($field), &$value))+)?.finish_non_exhaustive()
            }
        }
    };
}
