// The peers of benches/servers/scaling.rs.

package main

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"time"
)

const requestForEachCore = 50 * time.Microsecond

func spawnRate(length time.Duration) {
	const batch = 64
	counts, began, total := make(chan int), time.Now(), 0
	for i := 0; i < runtime.GOMAXPROCS(0); i++ {
		go func() {
			var group sync.WaitGroup
			count, done := 0, group.Done
			for ; time.Since(began) < length; count += batch {
				group.Add(batch)
				for j := 0; j < batch; j++ {
					go done()
				}
				group.Wait()
			}
			counts <- count
		}()
	}
	for i := 0; i < runtime.GOMAXPROCS(0); i++ {
		total += <-counts
	}
	fmt.Println(float64(total) / time.Since(began).Seconds())
}

// offer keeps this share of the cores busy, and prints how many it used.
func offer(share float64, length time.Duration) {
	began, before, sent := time.Now(), cpuTime(syscall.RUSAGE_SELF), 0.0
	request := requestForEachCore * time.Duration(runtime.GOMAXPROCS(0))
	for time.Since(began) < length {
		for due := share * float64(time.Since(began)/requestForEachCore); sent < due; sent++ {
			go computeFor(request)
		}
		time.Sleep(time.Millisecond)
	}
	fmt.Println(float64(cpuTime(syscall.RUSAGE_SELF)-before) / float64(time.Since(began)))
}
