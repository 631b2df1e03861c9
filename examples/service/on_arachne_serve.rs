//! The service with Arachne's server too. Its handlers are then Arachne's tasks, so one that blocks is
//! taken over.

#[arachne::main]
async fn main() -> service::Result<()> {
    let service::Service { address, router } = service::Service::from_arguments().await?;
    let (listener, stop) =
        (arachne::net::TcpListener::bind_async(address).await?, service::termination()?);
    println!("listening on http://{}", listener.local_addr()?);
    Ok(arachne::compat::hyper::serve(listener, router, stop).await?)
}
