//! The service on Arachne, with only the attribute changed.

#[arachne::main]
async fn main() -> service::Result<()> {
    service::Service::from_arguments().await?.serve().await
}
