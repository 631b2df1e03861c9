//! Rewrites a function so that its body runs on a new runtime.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, ItemFn, ReturnType, Type, parse_quote};

use crate::Attribute;
use crate::settings::Settings;

pub(crate) fn expand(
    attribute: Attribute,
    settings: TokenStream,
    item: TokenStream,
) -> TokenStream {
    let function: ItemFn = match syn::parse2(item) {
        Ok(function) => function,
        Err(error) => return error.into_compile_error(),
    };
    // The function is still emitted after an error, so that no second error says it is missing.
    let (settings, error) = match check(attribute, &function)
        .and(Settings::parse(attribute, settings))
        .and_then(|it| match it.current_thread {
            Some(span) if function.sig.asyncness.is_none() => {
                Err(Error::new(span, "this flavor needs an `async` function"))
            }
            _ => Ok(it),
        }) {
        Ok(settings) => (settings, None),
        Err(error) => (Settings::default(), Some(error.into_compile_error())),
    };
    let mark = (attribute == Attribute::Test && error.is_none())
        .then(|| quote!(#[::core::prelude::v1::test]));
    let function = rewrite(settings, function);
    quote!(#error #mark #function)
}

fn check(attribute: Attribute, function: &ItemFn) -> syn::Result<()> {
    let second = function.attrs.iter().find(|it| it.path().is_ident("test"));
    if let Some(second) = second.filter(|_| attribute == Attribute::Test) {
        Err(Error::new_spanned(second, "remove this: `#[arachne::test]` includes it"))
    } else if function.sig.ident == "main" && !function.sig.inputs.is_empty() {
        Err(Error::new_spanned(&function.sig.inputs, "`main` cannot take arguments"))
    } else {
        Ok(())
    }
}

fn rewrite(settings: Settings, mut function: ItemFn) -> ItemFn {
    let Settings { of_builder, worker_threads, current_thread, start_paused, seed, runtime_crate } =
        &settings;
    let (block, entry) = (&function.block, quote!(#runtime_crate::entry));
    let (output, is_unit) = match &function.sig.output {
        ReturnType::Default => (quote!(()), true),
        ReturnType::Type(_, named) => match &**named {
            Type::ImplTrait(_) | Type::Never(_) => (quote!(_), false),
            Type::Tuple(unit) if unit.elems.is_empty() => (quote!(()), true),
            named => (named.to_token_stream(), false),
        },
    };
    let mut body = match function.sig.asyncness.take() {
        Some(_) => quote!(move || #entry::wait_as_task::<#output>(async move #block)),
        None => quote!(move || -> #output #block),
    };
    // An error such as `Box<dyn Error>` cannot leave a simulated body's thread, so it is reported there.
    let is_simulated = settings.is_simulated();
    let diverges =
        matches!(&function.sig.output, ReturnType::Type(_, it) if matches!(**it, Type::Never(_)));
    let reports = is_simulated && !is_unit && !diverges;
    if reports {
        body = quote_spanned!(function.sig.output.span()=> #entry::reporting(#body));
        function.sig.output = parse_quote!(-> ::std::process::ExitCode);
    }

    let calls = of_builder.iter().map(|(name, value)| quote!(.#name(#value)));
    let mut builder = quote!(#entry::builder(#is_simulated) #(#calls)*);
    if let Some(count) = worker_threads {
        builder = quote!(#entry::worker_threads(#builder, #count));
    } else if current_thread.is_some() {
        builder = quote!(#entry::current_thread(#builder));
    }
    function.block = if is_simulated {
        let is_paused = start_paused.as_ref().map_or(quote!(false), ToTokens::to_token_stream);
        let seed = match seed {
            Some(seed) => quote!(::core::option::Option::Some(#seed)),
            None => quote!(::core::option::Option::None),
        };
        parse_quote!({ #entry::simulate(#builder, #is_paused, #seed, #body) })
    } else {
        parse_quote!({ #entry::run(#builder, #body) })
    };
    function
}
