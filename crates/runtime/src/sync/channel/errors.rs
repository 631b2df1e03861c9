//! The errors of sends and receives. Where `std::sync::mpsc` has a suitable type, it is reused.

use std::fmt;
pub use std::sync::mpsc::{RecvError, RecvTimeoutError, SendError, TryRecvError};

macro_rules! send_error {
    ($(#[$doc:meta])* $name:ident, $variant:ident, $text:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum $name<T> {
            #[doc = concat!("The send failed because ", $text, ".")]
            $variant(T),
            /// Every receiver has been dropped.
            Disconnected(T),
        }

        impl<T> $name<T> {
            /// The message that was not sent.
            pub fn into_inner(self) -> T {
                let ($name::$variant(message) | $name::Disconnected(message)) = self;
                message
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let variant = if let $name::$variant(_) = self { stringify!($variant) } else { "Disconnected" };
                write!(f, "{variant}(..)")
            }
        }

        impl<T> fmt::Display for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(if let $name::$variant(_) = self { $text } else { "the channel has no receiver" })
            }
        }

        impl<T> std::error::Error for $name<T> {}
    };
}

send_error! {
    /// The message that `try_send` did not send, and why.
    TrySendError, Full, "the channel is full"
}

send_error! {
    /// The message that `send_timeout` did not send, and why.
    SendTimeoutError, Timeout, "time ran out while the channel was full"
}
