//! Macros that forward a list of methods to another type's methods of the same names.

/// Implements `Read` and `Write` for `$type` by forwarding to the implementations for `&$type`.
macro_rules! io_by_reference {
    ([$($generics:tt)*] $type:ty) => {
        impl<$($generics)*> std::io::Read for $type {
            #[track_caller]
            fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
                (&*self).read(buffer)
            }

            #[track_caller]
            fn read_vectored(&mut self, buffers: &mut [std::io::IoSliceMut<'_>]) -> std::io::Result<usize> {
                (&*self).read_vectored(buffers)
            }
        }

        impl<$($generics)*> std::io::Write for $type {
            #[track_caller]
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                (&*self).write(bytes)
            }

            #[track_caller]
            fn write_vectored(&mut self, slices: &[std::io::IoSlice<'_>]) -> std::io::Result<usize> {
                (&*self).write_vectored(slices)
            }

            fn flush(&mut self) -> std::io::Result<()> {
                (&*self).flush()
            }
        }
    };
}

/// Forwards each listed method to the std socket inside. Only for methods that never block.
macro_rules! as_in_std {
    ($std:ty: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`", stringify!($std), "::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> std::io::Result<$result> {
            self.get().$name($($argument),*)
        }
    )*};
}
