package doctor

import "context"

func (c checker) onDemand(ctx context.Context) findings {
	detail, err := c.parts.OnDemand(ctx)
	if err != nil {
		return fail(explain(err))
	}
	return ok("%s", detail)
}
