// The peers of benches/primitives, benches/sync and benches/servers/fan_out.rs.

package main

import (
	"math/rand"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Each returns this many samples, in nanoseconds.
var primitives = map[string]func(count int) []float64{
	"remote spawn": func(count int) []float64 {
		return handOffs(count, func() { go arrive() })
	},
	"remote signal": func(count int) []float64 {
		signals := make(chan struct{}, 1)
		go func() {
			for range signals {
				arrive()
			}
		}()
		return handOffs(count, func() { signals <- struct{}{} })
	},
	"dispatch": func(count int) []float64 {
		var finished atomic.Int64
		finish := func() { finished.Add(1) }
		return laps(count, 1, 2000, func() {
			finished.Store(0)
			for i := 0; i < 2000; i++ {
				go finish()
			}
			for finished.Load() < 2000 {
			}
		})
	},
	"yield": func(count int) []float64 {
		go func() {
			for {
				runtime.Gosched()
			}
		}()
		return laps(count, 500, 2, runtime.Gosched)
	},
	"spawn and join": func(count int) []float64 {
		var group sync.WaitGroup
		done := group.Done
		return laps(count, 200, 1, func() {
			group.Add(1)
			go done()
			group.Wait()
		})
	},
	"ping-pong": func(count int) []float64 {
		pings, pongs := make(chan uint64, 1), make(chan uint64, 1)
		go func() {
			for number := range pings {
				pongs <- number
			}
		}()
		return laps(count, 200, 1, func() {
			pings <- 1
			<-pongs
		})
	},
	"fan-out": func(count int) []float64 {
		var group sync.WaitGroup
		parts := 4 * runtime.GOMAXPROCS(0)
		part := func() {
			spinFor(5 * time.Microsecond)
			group.Done()
		}
		return sample(count, func() float64 {
			spinFor(20 * time.Microsecond)
			began := time.Now()
			group.Add(parts)
			for i := 0; i < parts; i++ {
				go part()
			}
			group.Wait()
			return float64(time.Since(began))
		})
	},
}

var (
	origin    = time.Now()
	arrivedAt atomic.Int64
)

func arrive() {
	arrivedAt.Store(int64(time.Since(origin)))
}

func spinFor(length time.Duration) {
	for start := time.Since(origin); time.Since(origin)-start < length; {
	}
}

// sample warms up with a tenth as many again.
func sample(count int, measure func() float64) []float64 {
	samples := make([]float64, count+count/10+1)
	for at := range samples {
		samples[at] = measure()
	}
	return samples[len(samples)-count:]
}

// handOffs keeps running while it waits for each to arrive.
func handOffs(count int, send func()) []float64 {
	return sample(count, func() float64 {
		arrivedAt.Store(0)
		spinFor(time.Duration(1000 + rand.Intn(2000)))
		sentAt := int64(time.Since(origin))
		send()
		for arrivedAt.Load() == 0 {
		}
		return float64(arrivedAt.Load() - sentAt)
	})
}

// laps times batches of calls, each of which counts as so many operations.
func laps(count, batch, operations int, call func()) []float64 {
	return sample(count, func() float64 {
		began := time.Now()
		for i := 0; i < batch; i++ {
			call()
		}
		return float64(time.Since(began)) / float64(batch*operations)
	})
}
