//! The attributes `#[arachne::main]` and `#[arachne::test]`. Use them through `arachne-runtime`, with
//! its feature `macros`, where they are documented.

#![forbid(unsafe_code)]

mod expand;
mod settings;

use proc_macro::TokenStream;

/// Which attribute a function has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Attribute {
    Main,
    Test,
}

#[expect(missing_docs)]
#[proc_macro_attribute]
pub fn main(settings: TokenStream, function: TokenStream) -> TokenStream {
    expand::expand(Attribute::Main, settings.into(), function.into()).into()
}

#[expect(missing_docs)]
#[proc_macro_attribute]
pub fn test(settings: TokenStream, function: TokenStream) -> TokenStream {
    expand::expand(Attribute::Test, settings.into(), function.into()).into()
}
