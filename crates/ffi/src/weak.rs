//! Functions that a program may or may not be linked with.

/// Declares C functions as statics that are `None` unless the linker finds them. Stable Rust has no
/// weak references, so each is a word that assembly defines.
macro_rules! weak {
    ($(static $name:ident = $symbol:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        std::arch::global_asm!(
            concat!(".weak ", stringify!($symbol)),
            concat!(".pushsection .data.rel.ro.arachne_weak", stringify!($symbol), ",\"aw\""),
            concat!(".globl arachne_weak", stringify!($symbol)),
            concat!(".hidden arachne_weak", stringify!($symbol)),
            ".balign 8",
            concat!("arachne_weak", stringify!($symbol), ": .quad ", stringify!($symbol)),
            ".popsection",
        );
        unsafe extern "C" {
            #[link_name = concat!("arachne_weak", stringify!($symbol))]
            safe static $name: Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>;
        }
    )*};
}

pub(crate) use weak;
