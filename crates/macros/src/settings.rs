//! The `name = value` list of an attribute.

use proc_macro2::{Span, TokenStream};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitStr, Path, Result, Token, parse_quote, parse_quote_spanned};

use crate::Attribute;

/// What `start_paused` and `seed` decide themselves.
const SET_BY_SIMULATION: [&str; 4] = ["min_cores", "max_cores", "takeover_after", "arbiter"];

pub(crate) struct Settings {
    /// The methods to call on the builder. The compiler checks them, at the user's own tokens.
    pub(crate) of_builder: Vec<(Ident, Expr)>,
    /// These two are tokio's settings.
    pub(crate) worker_threads: Option<Expr>,
    pub(crate) current_thread: Option<Span>,
    pub(crate) start_paused: Option<Expr>,
    pub(crate) seed: Option<Expr>,
    pub(crate) runtime_crate: Path,
}

impl Default for Settings {
    fn default() -> Settings {
        let runtime_crate = parse_quote!(::arachne);
        Settings {
            of_builder: Vec::new(),
            worker_threads: None,
            current_thread: None,
            start_paused: None,
            seed: None,
            runtime_crate,
        }
    }
}

impl Settings {
    pub(crate) fn parse(attribute: Attribute, tokens: TokenStream) -> Result<Settings> {
        let list = |input: ParseStream<'_>| {
            Punctuated::<_, Token![,]>::parse_terminated_with(input, parse_one)
        };
        let (mut settings, mut seen) = (Settings::default(), Vec::new());
        for (name, value) in list.parse2(tokens)? {
            let (text, span) = (name.to_string(), name.span());
            if seen.contains(&text) {
                return refuse(span, format!("`{name}` is set twice"));
            }
            match text.as_str() {
                "start_paused" | "seed" if attribute == Attribute::Main => {
                    return refuse(span, format!("`{name}` is only for `#[arachne::test]`"));
                }
                "start_paused" => settings.start_paused = Some(value),
                "worker_threads" => settings.worker_threads = Some(value),
                "flavor" => match &*syn::parse2::<LitStr>(parse_quote!(#value))?.value() {
                    "multi_thread" => {}
                    "current_thread" => settings.current_thread = Some(span),
                    _ => {
                        return refuse(
                            span,
                            "`flavor` must be \"multi_thread\" or \"current_thread\"".to_owned(),
                        );
                    }
                },
                "seed" => settings.seed = Some(value),
                "crate" => {
                    settings.runtime_crate =
                        syn::parse2::<LitStr>(parse_quote!(#value))?.parse()?;
                }
                _ => settings.of_builder.push((name, value)),
            }
            seen.push(text);
        }
        settings.start_paused.take_if(|value| is_false(value));
        if let Some(span) = settings.current_thread {
            if settings.worker_threads.is_some() {
                return refuse(span, "this flavor has no `worker_threads`".to_owned());
            } else if settings.is_simulated() {
                let advice = "`start_paused` and `seed` are for Arachne's timers and tasks; for tokio's, call `tokio::time::pause()`";
                return refuse(span, advice.to_owned());
            }
        }
        let mut names = settings.of_builder.iter().map(|(name, _)| name);
        match names.find(|name| SET_BY_SIMULATION.iter().any(|it| name == it)) {
            Some(name) if settings.is_simulated() => refuse(
                name.span(),
                format!(
                    "`{name}` cannot be set with `start_paused` or `seed`, which use one worker"
                ),
            ),
            _ => Ok(settings),
        }
    }

    pub(crate) fn is_simulated(&self) -> bool {
        self.start_paused.is_some() || self.seed.is_some()
    }
}

/// A name alone stands for `name = true`.
fn parse_one(input: ParseStream<'_>) -> Result<(Ident, Expr)> {
    let name = Ident::parse_any(input)?;
    if input.is_empty() || input.peek(Token![,]) {
        return Ok((name.clone(), parse_quote_spanned!(name.span()=> true)));
    }
    input.parse::<Token![=]>()?;
    Ok((name, input.parse()?))
}

fn is_false(value: &Expr) -> bool {
    syn::parse2::<syn::LitBool>(parse_quote!(#value)).is_ok_and(|literal| !literal.value)
}

fn refuse<T>(span: Span, message: String) -> Result<T> {
    Err(Error::new(span, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(attribute: Attribute, text: &str) -> std::result::Result<Settings, String> {
        Settings::parse(attribute, text.parse().unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_bare_name_and_a_trailing_comma_are_taken() {
        let settings =
            parse(Attribute::Test, "tokio, start_paused, stack_size = 1 << 20,").unwrap();
        assert_eq!(settings.of_builder.len(), 2);
        assert!(settings.is_simulated());
        assert!(
            !parse(Attribute::Test, "start_paused = false, max_cores = 2").unwrap().is_simulated()
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (attribute, text, cause) in [
            (Attribute::Main, "pin = true, pin = false", "`pin` is set twice"),
            (Attribute::Main, "flavor = \"local\"", "`flavor` must be"),
            (
                Attribute::Main,
                "flavor = \"current_thread\", worker_threads = 2",
                "no `worker_threads`",
            ),
            (Attribute::Test, "flavor = \"current_thread\", start_paused", "tokio::time::pause"),
            (Attribute::Main, "seed = 1", "only for `#[arachne::test]`"),
            (Attribute::Test, "max_cores = 2, seed = 1", "`max_cores` cannot be set"),
            (Attribute::Test, "max_cores: 2", "expected `=`"),
        ] {
            let error = parse(attribute, text).err().unwrap();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
